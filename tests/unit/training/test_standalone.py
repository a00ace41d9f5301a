"""The Python trainer and the step components, held against plain torch loops."""

import copy
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from ignite.metrics import MeanAbsoluteError
from monai.inferers import SlidingWindowInferer
from torch.nn.functional import l1_loss, mse_loss

from bundle_trainer import AverageWeights, ClipGradients, Trainer
from bundle_trainer.components.steps import RouteOutputs
from bundle_trainer.errors import InputError

ROUTES = {"inputs": [0, 1], "truth": [2, 3]}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = torch.nn.Sequential(torch.nn.Linear(2, 4, bias=False), torch.nn.BatchNorm1d(4))
        self.head = torch.nn.Linear(4, 2)

    def forward(self, a, b):
        return self.head(self.body(torch.cat([a, 2 * b], 1))).split(1, 1)


def loss(first, second, total, difference):
    return mse_loss(first, total) + 3 * l1_loss(second, difference)


def batches(sizes=(4, 4, 4, 4, 4)):
    generator = torch.Generator().manual_seed(1)
    pairs = [torch.randn(2, size, 1, generator=generator) for size in sizes]
    return [(a, b, a + b, a - b) for a, b in pairs]


def values(network):
    return {name: each.tolist() for name, each in network.state_dict().items()}


def plain_loop(groups, divisor=1, clip=None):
    """Make an update from each group of batches. Return the network after each."""
    network, history = Net(), []
    optimizer = torch.optim.Adam(network.parameters())
    for group in groups:
        optimizer.zero_grad()
        for a, b, *truth in group:
            (loss(*network(a, b), *truth) / divisor).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(network.parameters(), clip)
        optimizer.step()
        history.append(copy.deepcopy(network))
    return history


@pytest.mark.parametrize(
    ("options", "groups"),
    [({}, "0 1 2 3 4"), ({"substeps": 2}, "0 0 1 1 2 2 3 3 4 4"), ({"accumulate": 2}, "01 23 4")],
)
def test_updates_equal_a_plain_loop(options, groups):
    data, trainer = batches(), Trainer(Net(), loss, callbacks=[ClipGradients(0.5)], **ROUTES, **options)
    trainer.fit(data, epochs=2)
    groups = [[data[int(place)] for place in group] for group in groups.split()] * 2
    assert values(trainer.network) == values(plain_loop(groups, options.get("accumulate", 1), clip=0.5)[-1])


def test_keys_arrays_and_named_outputs_route_like_positions():
    class Named(Net):
        def forward(self, a, b):
            first, second = super().forward(a, b)
            return {"second": second, "unused": None, "first": first}

    data = [dict(zip("abtd", (each.double().numpy() for each in batch), strict=True)) for batch in batches()]
    trainer = Trainer(Named(), loss, inputs=["a", "b"], outputs=["first", 0], truth=["t", -1])
    trainer.fit(batch for batch in data)
    assert values(trainer.network) == values(plain_loop([batch] for batch in batches())[-1])


def test_a_given_optimizer_is_kept_and_limits_count_on():
    network = Net()
    optimizer = torch.optim.SGD(network.parameters(), lr=0.0)
    trainer = Trainer(network, loss, optimizer, **ROUTES)
    trainer.freeze("head")
    assert len(trainer.fit(batches(), iterations=7)) == 7
    trainer.unfreeze()
    assert len(trainer.fit(itertools.cycle(batches()), iterations=6)) == 6
    assert len(trainer.fit(batches(), epochs=1, iterations=9)) == 5
    assert (trainer.optimizer is optimizer, trainer.iteration, trainer.epoch) == (True, 18, 4)
    assert torch.equal(network.head.weight, Net().head.weight)


def test_the_evaluator_weighs_batches_by_size():
    data, trainer = batches((7, 2)), Trainer(Net(), loss, **ROUTES)
    whole = [torch.cat(parts) for parts in zip(*data, strict=True)]
    first, second = Net().eval()(*whole[:2])
    result = trainer.evaluate(data)
    assert result.sizes == [7, 2] and result.losses[0] != result.losses[1]
    assert result.mean == pytest.approx(loss(first, second, *whole[2:]).item())
    metric = MeanAbsoluteError(lambda output: (output["pred"][0], output["label"][0]))
    (evaluator := trainer.make_evaluator(data, key_val_metric={"mae": metric})).run()
    assert evaluator.state.metrics == pytest.approx({"loss": result.mean, "mae": l1_loss(first, whole[2]).item()})


def test_frozen_layers_keep_weights_and_statistics_despite_momentum():
    trainer = Trainer(Net(), loss, **ROUTES)
    trainer.fit(batches())
    body, head = values(trainer.network.body), values(trainer.network.head)
    trainer.freeze("body")
    trainer.fit(batches())
    assert values(trainer.network.body) == body and values(trainer.network.head) != head
    trainer.unfreeze("body")
    trainer.fit(batches())
    assert all(each != body[name] for name, each in values(trainer.network.body).items())


def test_the_average_follows_its_formula_and_survives_a_save():
    first, second = (Trainer(Net(), loss, callbacks=[AverageWeights(0.3)], **ROUTES) for _ in range(2))
    first.fit(batches())
    torch.save(first.state_dict(), "state.pt")
    second.load_state_dict(torch.load("state.pt", weights_only=True))
    second.fit(batches())
    history = plain_loop([batch] for batch in batches() * 2)
    assert (values(second.network), second.iteration) == (values(history[-1]), 10)
    average = history[0].state_dict()
    for count, network in enumerate(history[1:], 2):
        decay = min(0.3, count / (count + 9))
        average = {name: decay * average[name] + (1 - decay) * each for name, each in network.state_dict().items()}
    history[0].load_state_dict(average)
    torch.testing.assert_close(second.infer([batches()[0][:2]])[0], history[0].eval()(*batches()[0][:2]))


# MONAI's `amp` always asks for CUDA's autocast. Only the scaler matters here.
@pytest.mark.filterwarnings("ignore:CUDA is not available.* Disabling autocast:UserWarning")
@pytest.mark.parametrize("fused", [False, True])
def test_hooks_see_unscaled_gradients_and_no_skipped_update(fused):
    class Watch:
        def __init__(self):
            self.heard = []

        def on_train_begin(self, training):
            training.trainer.amp, training.trainer.scaler = True, torch.GradScaler("cpu", init_scale=1024)

        def on_gradients(self, training):
            self.heard.append(training.network.weight.grad.item())

        def on_optimizer_step(self, training):
            self.heard.append(training.iteration)

    network, watch = torch.nn.Linear(1, 1, bias=False), Watch()
    torch.nn.init.zeros_(network.weight)
    optimizer = torch.optim.SGD(network.parameters(), lr=1, fused=fused)
    trainer = Trainer(network, torch.mul, optimizer, callbacks=[watch])
    trainer.fit([(torch.ones(1, 1), torch.tensor(slope)) for slope in (2.0, 1e38, 3.0)])
    assert (watch.heard, network.weight.item()) == ([2, 1, 3, 3], -5)


def test_a_callback_stops_on_a_validation_score():
    class Stop:
        def on_validation_end(self, training):
            if training.epoch == 2:
                training.stop(f"{training.scores['val_loss']}")

    trainer = Trainer(Net(), loss, **ROUTES)
    trainer.callbacks.append(Stop())
    assert len(trainer.fit(batches(), epochs=9, validation=batches((3,)))) == 10
    assert float(trainer.stopped_by) == trainer.evaluate(batches((3,))).mean


def test_inference_from_another_thread_waits_for_the_step_and_changes_nothing():
    inside, answered = threading.Event(), threading.Event()

    def slow_loss(*tensors):
        if not inside.is_set():
            inside.set()
            assert not answered.wait(0.2)
        return loss(*tensors)

    trainer, data = Trainer(Net(), slow_loss, **ROUTES), batches() * 8
    history = plain_loop([batch] for batch in data)
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(trainer.fit, data)
        assert inside.wait(60)
        answers = []
        for first, _ in trainer.infer_each([data[0]] * 40):
            answered.set()
            answers.append(first.tolist())
        training.result()
    assert values(trainer.network) == values(history[-1])
    possible = [network.eval()(*data[0][:2])[0].tolist() for network in history]
    assert all(answer in possible for answer in answers)


def test_no_lock_is_held_while_a_generator_waits():
    trainer = Trainer(Net(), loss, **ROUTES)

    def elsewhere():
        thread = threading.Thread(target=trainer.infer, args=(batches((2,)),), daemon=True)
        thread.start()
        thread.join(20)
        assert not thread.is_alive()

    def waiting():
        for batch in batches((2, 2)):
            elsewhere()
            yield batch

    assert len(trainer.fit(waiting())) == len(trainer.evaluate(waiting()).losses) == 2
    for _ in trainer.infer_each(waiting()):
        elsewhere()
        assert torch.is_grad_enabled() and trainer.network.training


def test_a_sliding_window_cuts_every_image_and_repeats_the_rest():
    def network(image, mask, factor):
        assert mask.dtype == torch.bool
        return image, image * mask + factor[..., None, None]

    inputs = torch.randn(1, 2, 9, 7), torch.rand(1, 1, 9, 7) > 0.5, torch.tensor([[3.0]])
    result = RouteOutputs(1, SlidingWindowInferer((4, 4), sw_batch_size=4))(inputs[0], network, *inputs[1:])
    torch.testing.assert_close(result, network(*inputs)[1])


@pytest.mark.parametrize(
    ("options", "data", "limits", "message"),
    [
        ({}, batches(), {}, "4 items, so it is not clear"),
        (ROUTES | {"outputs": 2}, batches(), {}, "no 2 in the network's output. Choose by position, from 0 to 1"),
        ({"inputs": "imag"}, [{"image": 0}], {}, "no `imag` in the batch. Did you mean image"),
        (ROUTES | {"substeps": 2, "accumulate": 2}, [], {}, "opposites"),
        (ROUTES, iter(batches()), {"epochs": 2}, "only once"),
        (ROUTES, iter([]), {}, "no batch"),
        (ROUTES, iter([]), {"iterations": 3}, "no batch"),
        (ROUTES, [], {}, "empty"),
        (ROUTES, batches(), {"epochs": 0}, "at least 1"),
    ],
)
def test_bad_input_is_explained(options, data, limits, message):
    with pytest.raises(InputError, match=message):
        Trainer(Net(), loss, **options).fit(data, **limits)
