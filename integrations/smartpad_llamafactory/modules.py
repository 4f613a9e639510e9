"""The modules of LLaMA-Factory that smartpad patches."""

HPARAMS = "llamafactory.hparams"
LOADER = "llamafactory.data.loader"
TUNER = "llamafactory.train.tuner"
V1_PARSER = "llamafactory.v1.config.arg_parser"
TRAINERS = {
    "llamafactory.train.pt.trainer": "CustomTrainer",
    "llamafactory.train.sft.trainer": "CustomSeq2SeqTrainer",
    "llamafactory.train.rm.trainer": "PairwiseTrainer",
    "llamafactory.train.dpo.trainer": "CustomDPOTrainer",
    "llamafactory.train.ppo.trainer": "CustomPPOTrainer",
    "llamafactory.train.kto.trainer": "CustomKTOTrainer",
}
