"""Windows and history in one buffer, under a model of an engine whose scheduler runs a step ahead."""

import random

import pytest
import torch

from oscar_kv.attention import PAGE, LayerSpec, Windows
from oscar_kv.cache import budget
from oscar_kv.cache.arena import Arena
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.codec.synthetic import random_layer_codec

ROWS = 5


def uneven_spec(windows):
    """Layer 0 is absent, and the others differ in heads, head size and widths."""
    shapes = {1: (32, 2, (2, 2)), 3: (64, 1, (4, 2)), 4: (32, 2, ((1, 4), 2))}
    codecs = {index: random_layer_codec(size, heads, bits=bits) for index, (size, heads, bits) in shapes.items()}
    return CacheSpec(
        {i: LayerSpec(codec, shapes[i][1], windows, torch.bfloat16) for i, codec in codecs.items()}, codecs
    )


def small_arena(page_size=PAGE, reserved_windows=1, device="cpu"):
    spec = uneven_spec(Windows(8, 24, 3))
    cost = budget.costs(spec, query_heads=2, context=64, chunk=64)
    plan = budget.divide(2**30, cost, spec.windows, page_size=page_size, max_tokens=16 * page_size, requests=ROWS)
    return Arena(spec, budget.Budget(**vars(plan) | {"reserved_windows": reserved_windows}), torch.device(device))


@pytest.mark.parametrize(
    ("seed", "page_size", "reserved_windows"), [(0, 64, 1), (1, 64, 2), (2, 128, 1), (3, 64, ROWS)]
)
def test_nothing_is_lost_or_shared_or_left_behind(seed, page_size, reserved_windows):
    check_traffic(seed, page_size, reserved_windows, "cpu")


def check_traffic(seed, page_size, reserved_windows, device):
    choose, arena = random.Random(seed), small_arena(page_size, reserved_windows, device)
    free, history, rows = list(range(1, 17)), {0: 0}, {0: 0}
    fresh, borrowings = set(), 0

    def page(number):
        first = int(arena.translate(torch.tensor(number * page_size, device=device))) // PAGE
        return [store.pool[first : first + page_size // PAGE] for store in arena.stores.values()]

    def row(number):
        return [store.window_buffer[number] for store in arena.stores.values()]

    def borrow(count):
        return torch.tensor([free.pop(choose.randrange(len(free))) for _ in range(count)], device=device)

    def release(number):
        del rows[number]
        if (pages := arena.release(number)) is not None:
            free.extend(pages.tolist())

    for _ in range(400):
        for _ in range(choose.randrange(4)):
            action, idle = choose.random(), sorted({*range(1, ROWS + 1)} - {*rows})
            if action < 0.3 and idle and arena.cost(0) <= len(free) * page_size:
                borrowings += bool(arena.cost(0))
                arena.take(number := choose.choice(idle), borrow)
                rows[number] = 0
            elif 0.3 <= action < 0.5 and len(rows) > 1:
                release(choose.choice(list(rows)[1:]))
            elif 0.5 <= action < 0.75 and free:
                history[number := int(borrow(1))] = 0
                fresh.add(number)
            elif len(history) > 1:
                del history[number := choose.choice(list(history)[1:])]
                free.append(number)
        arena.settle()

        # A page's bytes are below 128 and a row's above, or zero until they are written.
        for number, mark in history.items():
            assert all((part < 128).all() if number in fresh else (part == mark).all() for part in page(number))
        assert all((part == mark).all() for number, mark in rows.items() for part in row(number))
        fresh.clear()
        for number in history:
            history[number] = mark = choose.randrange(1, 128)
            [part.fill_(mark) for part in page(number)]
        for number in rows:
            rows[number] = 128 + number
            [part.fill_(128 + number) for part in row(number)]
        assert (len(free) + len(history) - 1) * page_size + arena.borrowed_tokens == 16 * page_size
        assert arena.borrowed_tokens == max(0, len(rows) - 1 - reserved_windows) * arena.window_pages * page_size
    assert borrowings > 20 or reserved_windows == ROWS
    arena.clear()
    assert arena.borrowed_tokens == 0 and not arena.cost(reserved_windows - 1)
    if reserved_windows < ROWS:
        assert arena.cost(reserved_windows)
    else:  # nothing has moved
        pages, windows = (part.view(torch.uint8) for part in arena.fixed_memory())
        assert len(pages) == 17 and all(pages[number, 0] == mark for number, mark in history.items())
        assert all(windows[number, 0] == mark for number, mark in rows.items())


def test_the_sinks_are_the_first_places_of_every_head():
    arena = small_arena()
    for view in arena.sinks():
        view[2] = 255
    for store in arena.stores.values():
        assert (store.pool.stride(0) % 128, store.pool.data_ptr() % 16, store.window_buffer.data_ptr() % 16) == (
            0,
            0,
            0,
        )
        for side in store.exact:
            assert side[2, :, :8].isnan().all() and side.isnan().sum() == side[2, :, :8].numel()
