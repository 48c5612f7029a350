"""The settings under which transformers' own processor cuts media as a run did."""

from collections.abc import Iterable
from dataclasses import replace

from hf_plm.families.layout import StockSettings
from hf_plm.finetuning.survey import ImageCut, Survey
from hf_plm.processor import PLMProcessor

_SIZES_COMPARED = 1000  # the most common ones, as each is tried under up to `max_tiles` settings


def closest_stock_settings(processor: PLMProcessor, survey: Survey) -> StockSettings:
    """Those that match the most rows; of equals, the nearest to the processor's own."""
    nearest, cuts = StockSettings.nearest(processor.settings), dict(survey.tiled_images.most_common(_SIZES_COMPARED))

    def rows_matched(stock: StockSettings) -> int:
        several = survey.rows_of_several if stock.vision_input_type == "vanilla" else 0
        return several + sum(cuts[cut] for cut in matching_cuts(stock, processor, cuts))

    missed = cuts.keys() - set(matching_cuts(nearest, processor, cuts))
    limits = sorted({processor.image_layout.limit_for(grid) for _, grid in missed if grid})
    tilings = [nearest._replace(max_num_tiles=limit) for limit in limits]
    best = max([nearest, nearest._replace(vision_input_type="vanilla"), *tilings], key=rows_matched)
    return processor.image_layout.closest_sampling(best, survey.videos)


def matching_cuts(stock: StockSettings, processor: PLMProcessor, cuts: Iterable[ImageCut]) -> list[ImageCut]:
    layout = replace(processor.image_layout, tiling=stock.vision_input_type)
    return [(size, grid) for size, grid in cuts if layout.grid(size, stock.max_num_tiles) == grid]
