"""MindSpeed-LLM and MindSpeed-MM."""
