import pytest
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure

from bundle_trainer.events import Event
from bundle_trainer.training.launch.torchrun import cause

NOTICED = Event("failure", "Another rank ended unexpectedly.", {"rank": 0, "exit_code": 1, "own": False})


def summary(codes):
    """What torchrun logs when it finds these ranks ended, in this order."""
    failures = {rank: ProcessFailure(rank, 100 + rank, code, "absent") for rank, code in codes.items()}
    return str(ChildFailedError("rank", failures))


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize(("code", "told"), [(-9, "rank 1 was killed by SIGKILL"), (3, "rank 1 ended with exit code 3")])
def test_the_rank_that_ended_without_a_word_is_the_cause_whichever_torchrun_saw_first(order, code, told):
    log = summary({rank: code if rank else 1 for rank in order})
    assert told in str(cause([NOTICED], 0, log))


def test_a_rank_that_torchrun_ended_itself_is_not_the_cause():
    log = "Unable to shutdown process 101 via 15, forcefully exiting via 9\n" + summary({0: 1, 1: -9, 2: -15})
    assert str(cause([NOTICED], 0, log)) == "Rank 0: Another rank ended unexpectedly."
