import json

import monai.transforms as mt
import pytest
import torch
from ignite.engine import Engine, Events
from ignite.metrics import Accuracy
from monai.data import list_data_collate
from monai.engines import SupervisedEvaluator
from monai.handlers import from_engine
from sameness import assert_same
from support import BOTH

from bundle_trainer.worker.speed.common import outputs


@pytest.mark.parametrize(
    ("extra", "is_quick"), [({"source": "a", "age": torch.ones(3)}, True), ({"note": None}, False)]
)
def test_metadata_that_is_split_once_gives_the_stock_items(scans, extra, is_quick):
    load = mt.Compose([mt.LoadImaged(BOTH, ensure_channel_first=True), mt.Flipd(BOTH)])
    cases = json.loads(scans.read_text())["training"][:3]
    batch = list_data_collate([load({key: scans.with_name(case[key]) for key in BOTH}) for case in cases]) | extra
    states = []
    for tuned in (False, True):
        accuracy = {"accuracy": Accuracy(from_engine(["label", "label"]))}
        engine = SupervisedEvaluator("cpu", [batch], torch.nn.ReLU(), key_val_metric=accuracy)
        assert not tuned or (outputs.split_metadata_once(engine) and outputs.score_bare_tensors(engine))
        engine.run()
        states.append([engine.state.batch, engine.state.output, engine.state.metrics])
    assert_same(*states)
    assert bool(outputs._items(batch, {})) == is_quick
    first = engine.state.output[0]
    assert first["image"].meta is not first["pred"].meta


def test_the_last_validation_case_is_let_go_when_the_next_epoch_starts():
    trainer, evaluator, held = Engine(lambda *_: held.append(evaluator.state.output)), Engine(lambda _, x: x), []
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(["volume"]))
    outputs.drop_last_validation_case(trainer, evaluator)
    trainer.run([0], max_epochs=2)
    assert held == [None, None] and evaluator.state.output == "volume"
