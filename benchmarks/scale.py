"""What must not grow with size: memory with the rows of a file, and time with the length of a video."""

import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import av
import datasets
import numpy as np
import pyarrow as pa
from material import photograph, prose
from measuring import median_seconds, peak_gib, print_setup, require_agreement

from hf_plm import SequenceLengthSampler, read_conversations
from hf_plm.conversation import Media
from hf_plm.media import frame_indices
from hf_plm.media.video import open_video

FPS, KEYFRAME_EVERY = 25, 50


def read(path: Path) -> tuple[int, float, float]:
    datasets.config.HF_DATASETS_CACHE = path.parent
    datasets.disable_progress_bars()
    start = time.perf_counter()
    return len(read_conversations(path)), time.perf_counter() - start, peak_gib()


def write_video(path: Path, minutes: int) -> None:
    """Two seconds of a slow pan, encoded once and repeated."""
    scene, piece = np.asarray(photograph(1, (800, 360))), path.with_suffix(".piece.mp4")
    with av.open(str(piece), "w") as container:
        stream = container.add_stream("libx264", FPS, width=640, height=360)
        for shift in range(KEYFRAME_EVERY):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene[:, shift : shift + 640].copy())))
        container.mux(stream.encode())
    with av.open(str(path), "w") as container:
        copy = None
        for repeat in range(minutes * 60 * FPS // KEYFRAME_EVERY):
            with av.open(str(piece)) as source:
                copy = copy or container.add_stream_from_template(source.streams.video[0])
                for packet in filter(lambda packet: packet.size, source.demux()):
                    offset = int(repeat * KEYFRAME_EVERY / FPS / packet.time_base)
                    packet.pts, packet.dts, packet.stream = packet.pts + offset, packet.dts + offset, copy
                    container.mux(packet)


def take_frames(path: Path) -> None:
    with open_video(Media("video", str(path))) as video:
        require_agreement(
            len(list(video.frames(frame_indices(video.count_frames(), video.fps)))) == 32, "not 32 frames"
        )


def main() -> None:
    print_setup("datasets", "av")
    random = np.random.default_rng(0)
    rows = [json.dumps({"question": prose(random, 20), "answer": prose(random, 420)}) for _ in range(1000)]
    with tempfile.TemporaryDirectory() as folder:
        for thousands in (100, 1000):
            path = Path(folder, "rows.json")
            with path.open("w") as stream:
                stream.writelines(("," if index else "[") + ",".join(rows) for index in range(thousands))
                stream.write("]")
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                count, seconds, peak = pool.submit(read, path).result()
            require_agreement(count == 1000 * thousands, "rows were lost")
            print(
                f"A JSON array of {count:,} rows, {path.stat().st_size / 2**30:.1f} GiB: {seconds:.0f} s, "
                f"peak memory {peak:.2f} GiB"
            )

        videos = {f"{minutes} minutes": Path(folder, f"{minutes}.mp4") for minutes in (5, 60)}
        for name, path in videos.items():
            write_video(path, int(name.split()[0]))
        for name, seconds in median_seconds(
            {name: partial(take_frames, path) for name, path in videos.items()}, 5
        ).items():
            print(f"32 frames of 640×360 H.264 from {name}: {seconds:.2f} s")

    offsets = np.append(0, random.integers(1, 100, 1_000_000).cumsum()).astype(np.int32)
    sequences = datasets.Dataset(
        pa.table({"input_ids": pa.ListArray.from_arrays(offsets, np.zeros(offsets[-1], np.int32))}), fingerprint="x"
    )
    (seconds,) = median_seconds({"sampler": lambda: list(SequenceLengthSampler(sequences))}, 3).values()
    print(f"SequenceLengthSampler over 1,000,000 rows: {seconds:.2f} s")


if __name__ == "__main__":
    main()
