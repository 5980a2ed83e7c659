"""The longest sequence, as text."""

from planner.questions.longest import Longest

LIMITS = {
    "memory": "",
    "positions": " The model has no more learned positions.",
    "size limit": " No longer one is tried.",
    "time limit": " The time limit ended the search, so a longer one may fit.",
    "effort limit": " A longer one may fit: its search reached the limit of effort, which --time-limit lifts.",
    "interrupt": " The search was interrupted, so a longer one may fit.",
}


def trying_text(seq_len: int) -> str:
    return f"trying {seq_len:,} tokens"


def longest_text(longest: Longest) -> str:
    return f"Longest sequence that fits: {longest.job.job.seq_len:,} tokens.{LIMITS[longest.limited_by]}"
