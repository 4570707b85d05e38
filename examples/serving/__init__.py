"""A small inference engine for Llama-style models, on top of jaxkv.

llama          the model: `store` and `attend` inside a scan over layers
files          a checkpoint's files, from the Hugging Face Hub or a folder
checkpoint     its settings and weights
tokenizer      text to tokens and back
options        what the commands that take prompts share
kv_formats     names for cache formats, and calibration of static scales
scheduler      continuous batching and preemption, with blocks from `jaxkv.prefix.BlockPool`
engine         the jitted step that carries out the scheduler's plans
saved_prompts  prompts' blocks in files, for a later run
"""
