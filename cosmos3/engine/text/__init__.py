"""The reasoner as a language model: chat, completions and prompt upsampling."""
