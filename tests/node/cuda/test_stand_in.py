"""The stand-in itself. A guard that cannot raise would make the other tests worth nothing."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.support.cuda.timeline import Misuse


@pytest.fixture(autouse=True)
def _on_the_stand_in(stand_in):
    pass


def on_gpu(index):
    return torch.zeros(2**18, device=torch.device("cuda", index))


def mark(stream=None):
    event = torch.cuda.Event(enable_timing=True)
    event.record(stream)
    return event


def capture():
    return torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local")


def ring():
    return [dist.P2POp(dist.irecv, on_gpu(1), 0), dist.P2POp(dist.isend, on_gpu(1), 0)]


def test_events_give_milliseconds_and_only_after_their_own_gpu_is_synchronised():
    torch.cuda._sleep(10**6)
    start = mark()
    torch.cuda._sleep(4 * 10**6)
    end = mark()
    torch.cuda.synchronize(1)
    with pytest.raises(Misuse, match="event is read before"):
        start.elapsed_time(end)
    torch.cuda.synchronize(0)
    assert start.elapsed_time(end) == pytest.approx(2)


def test_an_event_stays_on_its_gpu():
    first, second = mark(torch.cuda.Stream(0)), mark(torch.cuda.Stream(1))
    with pytest.raises(Misuse, match="event of GPU 0 is recorded on GPU 1"):
        first.record(torch.cuda.Stream(1))
    with pytest.raises(Misuse, match="recorded on GPU 0 and GPU 1"):
        first.elapsed_time(second)


def test_an_event_must_be_recorded_and_timed():
    untimed = torch.cuda.Event()
    with pytest.raises(Misuse, match="never recorded"):
        torch.cuda.Stream().wait_event(untimed)
    untimed.record()
    with pytest.raises(Misuse, match="timing enabled"):
        untimed.elapsed_time(mark())


@pytest.mark.parametrize("read", [torch.sum, lambda tensor: tensor[0].item()], ids=["kernel", "host"])
def test_a_tensor_is_not_read_before_its_writer_is_synchronised(read):
    side = torch.cuda.Stream(0)
    with torch.cuda.stream(side):
        tensor = on_gpu(0)
    with pytest.raises(Misuse, match="before the stream that wrote it"):
        read(tensor)
    side.synchronize()
    assert read(tensor) == 0


def test_pinned_memory_is_not_touched_while_a_copy_is_under_way():
    source, destination = (torch.zeros(2**18, pin_memory=True) for _ in range(2))
    destination.copy_(on_gpu(0).copy_(source, non_blocking=True), non_blocking=True)
    with pytest.raises(Misuse, match="before the stream that wrote it"):
        destination.sum()
    with pytest.raises(Misuse, match="before the stream that reads it"):
        source.fill_(1)


def test_a_kernel_takes_tensors_of_one_device():
    for other in (on_gpu(1), torch.zeros(2**18)):
        with pytest.raises(Misuse, match="different devices"):
            on_gpu(0) + other
    with pytest.raises(Misuse, match="no GPU 3"):
        on_gpu(3)


def test_opposite_copies_take_turns_with_one_stream_on_each_gpu(cuda):
    buffers = [(on_gpu(source), on_gpu(1 - source)) for source in (0, 1)]
    torch.cuda.synchronize(0)
    torch.cuda.synchronize(1)
    streams = [torch.cuda.Stream(0), torch.cuda.Stream(1)]
    with torch.cuda.stream(streams[0]), torch.cuda.stream(streams[1]):
        torch.cuda._sleep(10**7)
        for source, destination in buffers:
            destination.copy_(source, non_blocking=True)
    hold, there, back = cuda.records[-3:]
    assert [there.stream, back.stream] == streams
    assert (there.start, back.start) == (hold.end, there.end)


def test_cuda_does_not_survive_a_fork(monkeypatch):
    torch.cuda.init()
    monkeypatch.setattr(os, "getpid", lambda: 0)
    with pytest.raises(Misuse, match="before the fork"):
        torch.cuda.init()


def test_a_collective_needs_set_device():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    with pytest.raises(Misuse, match="before set_device"):
        dist.all_reduce(on_gpu(0))


@pytest.mark.usefixtures("member")
class TestInAGroup:
    def test_a_collective_stays_on_the_ranks_gpu(self):
        for tensor in (on_gpu(0), torch.zeros(1)):
            with pytest.raises(Misuse, match="not on this rank's GPU"):
                dist.all_reduce(tensor)
        with pytest.raises(Misuse, match="guess its GPU"):
            dist.barrier()

    def test_a_message_is_not_read_before_it_is_waited_for(self):
        dist.batch_isend_irecv(messages := ring())
        with pytest.raises(Misuse, match="before the stream that wrote it"):
            messages[0].tensor.sum()

    @pytest.mark.parametrize("wait", ["synchronize", "item", "barrier"])
    def test_nothing_synchronises_inside_a_capture(self, wait):
        waits = {
            "synchronize": torch.cuda.synchronize,
            "item": on_gpu(1)[0].item,
            "barrier": lambda: dist.barrier(device_ids=[1]),
        }
        with pytest.raises(Misuse, match="synchronising inside a capture"), capture():
            waits[wait]()

    def test_a_capture_needs_a_warm_up_and_a_wait(self):
        messages = ring()
        with pytest.raises(Misuse, match="connect inside a capture"), capture():
            dist.batch_isend_irecv(messages)
        dist.batch_isend_irecv(messages)
        with pytest.raises(Misuse, match="never waited for"), capture():
            dist.batch_isend_irecv(messages)

    def test_a_graph_is_in_the_way_of_plain_collectives_and_of_leaving(self):
        os.environ["NCCL_GRAPH_MIXING_SUPPORT"] = "0"
        dist.all_reduce(tensor := on_gpu(1))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            dist.all_reduce(tensor)
        graph.replay()
        with pytest.raises(Misuse, match="while a graph is under way"):
            dist.all_reduce(tensor)
        with pytest.raises(Misuse, match="hangs while a graph"):
            dist.destroy_process_group()

    def test_ddp_is_told_the_models_gpu(self):
        with pytest.raises(Misuse, match=r"device_ids=\[0\]"):
            DistributedDataParallel(torch.nn.Linear(2, 2).to(torch.device("cuda", 1)), device_ids=[0])
