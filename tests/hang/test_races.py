"""Several threads and processes may diagnose one job at the same time."""

from support import until

from emu.hang import stacks
from emu.job.job import JobWord, RankWord
from emu.job.settings import Settings
from emu.runtime import api


def test_a_request_for_stacks_that_an_earlier_one_has_overwritten_is_made_again():
    with api.isolated(Settings(), "stack requests") as process:
        job = process.rank_context.job
        seen = []

        def overwrite_once(_seconds):
            seen.append(job.words[JobWord.STACK_REQUEST])
            if len(seen) == 1:
                # What a slower watchdog leaves behind: its own request, and the agent's answer to that.
                until(lambda: job.row(0)[RankWord.STACK_ANSWER] == seen[0])
                job.words[JobWord.STACK_REQUEST] = job.row(0)[RankWord.STACK_ANSWER] = 1

        request = stacks.ask_for_stacks(job, overwrite_once)
        assert job.words[JobWord.STACK_REQUEST] == request
        until(lambda: job.row(0)[RankWord.STACK_ANSWER] == request)
