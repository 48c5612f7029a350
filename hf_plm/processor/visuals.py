"""A picture or video together with how it is cut: decided from its header, and carried out when a batch is made."""

from collections.abc import Iterator
from typing import NamedTuple

from PIL import Image

from hf_plm.conversation import Media
from hf_plm.errors import DataError
from hf_plm.media.geometry import Grid
from hf_plm.media.images import image_size, read_image


class Header(NamedTuple):
    size: tuple[int, int]
    num_frames: int = 0
    fps: float = 0
    file_size: int = 0
    promised_seconds: float = 0


def read_header(media: Media) -> Header:
    if media.kind == "image":
        return Header(image_size(media))
    from hf_plm.media.video import open_video

    with open_video(media) as video:
        return Header(video.frame_size, video.count_frames(), video.fps, video.size, video.promised_seconds)


class Visual(NamedTuple):
    media: Media
    signature: tuple[int, ...]  # an image's width and height, or a video's bytes: what the cut was decided from
    grid: Grid | None = None
    frames: tuple[int, ...] = ()

    @property
    def tiles(self) -> int:
        return len(self.frames) or 1 + (self.grid[0] * self.grid[1] if self.grid else 0)

    def pictures(self) -> Iterator[Image.Image]:
        """The decoded image, or the chosen frames."""
        if self.media.kind == "image":
            image = read_image(self.media)
            self._check(image.size)
            yield image
            return
        from hf_plm.media.video import open_video

        with open_video(self.media) as video:
            self._check((video.size,))
            yield from video.frames(self.frames)

    def _check(self, signature: tuple[int, ...]) -> None:
        if signature != self.signature:
            raise DataError(
                f"the {self.media.name} has changed since it was prepared: its size was {self.signature}, "
                f"and is {signature}",
                "Prepare the data again with prepare_dataset or hf-plm prepare; in Dataset.map, pass "
                "load_from_cache_file=False.",
                cause="changed media",
            )
