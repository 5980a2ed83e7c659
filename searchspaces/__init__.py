"""Which strategies are legal and worth trying?"""
