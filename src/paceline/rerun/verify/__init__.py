"""`paceline verify`: does a script repeat, and resume, exactly?"""
