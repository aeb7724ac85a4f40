"""Files of bare tokens: Megatron's, NumPy's, OLMo's, nanoGPT's and llm.c's.

`files` finds what goes together and reads the headers, `rows` says where rows lie, and `source` reads them.
"""
