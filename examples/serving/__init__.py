"""A small inference engine for Llama-style models, on top of jaxkv.

llama       the model: `store` and `attend` inside a scan over layers
files       a checkpoint's files, from the Hugging Face Hub or a folder
checkpoint  its settings and weights
tokenizer   text to tokens and back
kv_formats  names for cache formats, and calibration of static scales
blocks      the block allocator
scheduler   continuous batching, prefix sharing and preemption, in plain Python
engine      the jitted step that carries out the scheduler's plans
"""
