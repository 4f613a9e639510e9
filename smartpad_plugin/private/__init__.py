"""Every private name of another library that smartpad uses. Look here first when a new release breaks something."""
