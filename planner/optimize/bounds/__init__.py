"""Lower bounds on step time, which let a search skip nearly all layouts and still prove its gap.

`frontier.py` walks the space best bound first. `families.py` bounds many layouts at once, roughly, and `layouts.py`
bounds one layout closely. Each bound is the optimum of an easier problem that allows all the real splits and more, so
no real split can be faster. The costs that go in are the simulator's own.
"""
