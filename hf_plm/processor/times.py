"""A row's `<|timeN|>` tags, which can be filled only once its video's frames are chosen."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hf_plm.core.annotation import Annotation
from hf_plm.core.conversation import Media
from hf_plm.errors import OTHER_UNITS, DataError, plural
from hf_plm.media.files import frame_files
from hf_plm.media.moments import TIME_TAG, Timeline
from hf_plm.media.visuals import Header, Visual
from hf_plm.processor.faults import is_past_the_end


def with_frame_counts(text: str, count: int) -> str:
    return text.replace("{num_frames}", str(count)).replace("{last_frame}", str(count - 1))


@dataclass
class Times:
    annotation: Annotation
    video: Visual
    timeline: Timeline
    teaches: bool

    @staticmethod
    def of(
        annotation: Annotation, visuals: Sequence[Visual], header_of: Callable[[Media], Header], teaches: bool
    ) -> "Times":
        if len(videos := [visual for visual in visuals if visual.frames]) != 1:
            raise DataError(
                f"the row is about moments, but has {plural(len(videos), 'video')}",
                "Give it one.",
                cause="tags do not match media",
            )
        video = videos[0]
        if annotation.intervals and not annotation.total_frames and frame_files(video.media) is not None:
            raise DataError(
                f"the {video.media.name} is a list of frames, which have no times, but the row has intervals",
                "Give a video file, or write the answer in indices of the frames shown, as in [3, 17].",
                cause="bad value",
            )
        return Times(annotation, video, Timeline.of(video, header_of(video.media)), teaches)

    def fill(self, text: str) -> str:
        text = with_frame_counts(text, len(self.video.frames))
        return TIME_TAG.sub(lambda tag: "[{}, {}]".format(*self._frames(self._named(tag))), text)

    def seconds_in(self, text: str) -> list[list[float]]:
        """Those parts of the intervals that lie in the clip. Empty if they are counted in frames."""
        first, last = self.timeline.clip
        intervals = () if self.annotation.total_frames else map(self._named, TIME_TAG.finditer(text))
        return [[min(max(time, first), last) for time in interval] for interval in intervals]

    def _named(self, tag: re.Match[str]) -> Sequence[float]:
        if int(tag[1]) >= len(self.annotation.intervals):
            raise DataError(
                f"the text names {tag[0]}, but the row has {plural(len(self.annotation.intervals), 'interval')}",
                'Intervals count from 0. Add it, in seconds, as in "intervals": [[1.5, 4]].',
                cause="missing interval",
            )
        return self.annotation.intervals[int(tag[1])]

    def _frames(self, interval: Sequence[float]) -> Sequence[float]:
        (start, end), count, media = interval, len(self.video.frames), self.video.media
        if total := self.annotation.total_frames:  # These are PLM-VideoBench's operations.
            return [min(int(frame / (total / count)), count - 1) for frame in interval]
        duration, which = self.timeline.duration, f"the interval from {start:g} to {end:g} s"
        if is_past_the_end(end, duration) or start > duration:
            raise DataError(
                f"{which} is past the end of the {media.name}, which lasts {duration:.2f} s",
                "Give intervals in seconds, and check that it is the right video.",
                cause=OTHER_UNITS if end > 10 * duration else "interval outside the video",
            )
        if end < (media.start_time or 0) or start > (media.end_time or duration):
            raise DataError(
                f"{which} lies outside the row's clip",
                "Count intervals from the start of the video's file, as start_time and end_time are.",
                cause="interval outside the video",
            )
        if frames := self.timeline.frames_in(start, end):
            return frames
        nearest = self.timeline.nearest((start + end) / 2)
        if not self.teaches:  # To leave the row out of a score would flatter the model.
            return nearest, nearest
        raise DataError(
            f"none of the {plural(count, 'frame')} that are shown falls in {which}; the nearest is at "
            f"{self.timeline.times[nearest]:.2f} s",
            "Raise max_frames, give the row a shorter clip with start_time and end_time, or set on_error to skip.",
            cause="interval between frames",
        )
