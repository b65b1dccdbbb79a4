"""Lhotse Shar for each workload, set up as a careful user would, from Lhotse's own parts where it has them."""

import lhotse
import scipy.signal  # noqa: F401  Without torchaudio, Lhotse resamples with it, and would import it on the clock.
import torch
from lhotse import dataset as parts
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from benchmarks import workloads
from benchmarks.corpus import BUDGET, RATE, rows
from benchmarks.peers import duration_bins, greedy_packs, whisper_extractor


def pipeline(shards, workload, banks):
    """A function that builds the loader, and one that gives a batch's data and lengths."""
    bins = duration_bins([row["duration"] for row in rows(shards.parent)])
    batches = Batches(workload, banks)

    def build():
        cuts = lhotse.CutSet.from_shar(in_dir=shards, shuffle_shards=True, split_for_dataloading=True)
        if workload.stored == "mp3":
            cuts = cuts.resample(RATE)
        common = {"shuffle": True, "rank": 0, "world_size": 1}
        if workload.stored == "codes":
            dataset = Packs(cuts.shuffle(buffer_size=1000))
        elif workload.features == "whisper":  # all clips are padded to 30 s, so buckets would gain nothing
            sampler = parts.DynamicCutSampler(
                cuts, max_cuts=workloads.WHISPER_BATCH, shuffle_buffer_size=1000, **common
            )
            dataset = parts.IterableDatasetWrapper(batches, sampler)
        else:
            sampler = parts.DynamicBucketingSampler(
                cuts, max_duration=BUDGET, duration_bins=bins, buffer_size=4000, **common
            )
            dataset = parts.IterableDatasetWrapper(batches, sampler)
        start = parts.make_worker_init_fn(0, 1, seed=0)
        return DataLoader(dataset, batch_size=None, num_workers=2, worker_init_fn=start, collate_fn=tuple)

    return build, lambda batch: batch[:2]


def loose_files(manifest, workload):
    """The same for a manifest of cuts, whose batches the main process draws, as in icefall."""
    bins = duration_bins([row["duration"] for row in rows(manifest.parent)])
    batches = Batches(workload, None)

    def build():
        cuts = lhotse.load_manifest_lazy(manifest)
        sampler = parts.DynamicBucketingSampler(
            cuts, max_duration=BUDGET, duration_bins=bins, buffer_size=4000, shuffle=True, rank=0, world_size=1
        )
        return DataLoader(batches, sampler=sampler, batch_size=None, num_workers=2, collate_fn=tuple)

    return build, lambda batch: batch[:2]


def _mixed_fbank():
    """The channels are mixed before resampling. With Lhotse's own order of steps, each would be resampled."""
    fbank, resample = lhotse.Fbank(), lhotse.augmentation.Resample(48000, RATE)

    def inputs(cuts):
        clips = (resample(cut.load_audio().mean(axis=0, keepdims=True)) for cut in cuts)
        features = [torch.from_numpy(fbank.extract(clip, RATE)) for clip in clips]
        return pad_sequence(features, batch_first=True), torch.tensor([len(one) for one in features])

    return inputs


class Batches(torch.utils.data.Dataset):
    """The steps of K2SpeechRecognitionDataset, without its validation and its table of supervisions."""

    def __init__(self, workload, banks):
        self.cut_transforms, self.masks = _augmentation(*banks) if workload.augmented else ([], None)
        if workload.features == "whisper":
            extract = whisper_extractor()
            self.inputs = lambda cuts: extract([cut.load_audio()[0] for cut in cuts])
        elif workload.is_stereo:
            self.inputs = _mixed_fbank()
        elif workload.features:  # clip by clip is faster on one thread than Lhotse's default, a batch at once
            self.inputs = parts.OnTheFlyFeatures(lhotse.Fbank(), use_batch_extract=False)
        else:
            self.inputs = parts.PrecomputedFeatures() if workload.stored == "lilcom" else parts.AudioSamples()

    def __getitem__(self, cuts):
        for transform in self.cut_transforms:
            cuts = transform(cuts)
        data, lengths = self.inputs(cuts)[:2]
        if self.masks:
            data = self.masks(data)
        return data, lengths, [cut.supervisions[0].text for cut in cuts]


def _augmentation(noises, responses):
    """Noises and responses are loose files, as in Lhotse's recipes, so only a noise's stretch is read."""
    noises, responses = (
        [lhotse.Recording.from_file(row["audio_filepath"]) for row in rows(bank)] for bank in (noises, responses)
    )
    changed = [speed for speed in workloads.SPEEDS if speed != 1]
    cut_transforms = [
        parts.PerturbSpeed(changed, p=len(changed) / len(workloads.SPEEDS)),
        parts.ReverbWithImpulseResponse(responses, p=workloads.AUGMENTED_SHARE),
        parts.CutMix(
            lhotse.CutSet.from_cuts(noise.to_cut() for noise in noises),
            snr=workloads.SNR_DB,
            p=workloads.AUGMENTED_SHARE,
            pad_to_longest=False,
            random_mix_offset=True,
        ),
    ]
    masks = parts.SpecAugment(
        time_warp_factor=None,
        num_feature_masks=workloads.FREQ_MASKS,
        features_mask_size=workloads.FREQ_WIDTH,
        num_frame_masks=workloads.TIME_MASKS,
        frames_mask_size=workloads.TIME_WIDTH,
        max_frames_mask_fraction=workloads.MAX_TIME_SHARE,
        p=1.0,
    )
    return cut_transforms, masks


class Packs(torch.utils.data.IterableDataset):
    def __init__(self, cuts):
        self.cuts = cuts

    def __iter__(self):
        return greedy_packs((cut.load_custom("codes"), cut.supervisions[0].text) for cut in self.cuts)
