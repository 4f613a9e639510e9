"""What a run computed: its counts, and the report that holds them."""
