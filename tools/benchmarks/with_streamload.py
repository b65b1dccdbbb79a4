"""streamload's loader for each workload, with default options."""

from benchmarks import corpus, workloads
from streamload import AddNoise, Fbank, Loader, Mel, Reverb, ShardDataset, SpecAugment, SpeedPerturb


def pipeline(shards, workload, banks):
    """A function that builds the loader, and one that gives a batch's data and lengths."""

    def build():
        return Loader(ShardDataset(shards, **options(workload, banks)), num_workers=2)

    def tensors(batch):
        name = next(name for name in ("codes", "features", "audio") if name in batch)
        return batch[name], batch[f"{name}_lens"]

    return build, tensors


def options(workload, banks):
    if workload.stored == "codes":
        return {"pack": workloads.PACK, "cost": "codes"}
    if workload.features == "whisper":
        return {"batch_size": workloads.WHISPER_BATCH, "features": Mel.whisper(), "pad_to": workloads.WHISPER_SECONDS}
    chosen = {"max_duration": corpus.BUDGET}
    if workload.features:
        chosen |= {"features": Fbank(), "sample_rate": corpus.RATE}
    if workload.is_stereo:
        chosen["channel"] = "mix"
    if workload.augmented:
        noises, responses = (corpus.shards(bank, "wav") for bank in banks)
        chosen["transforms"] = [
            SpeedPerturb(workloads.SPEEDS),
            Reverb(responses, p=workloads.AUGMENTED_SHARE),
            AddNoise(noises, workloads.SNR_DB, p=workloads.AUGMENTED_SHARE),
        ]
        masks = SpecAugment(
            freq_masks=workloads.FREQ_MASKS,
            freq_width=workloads.FREQ_WIDTH,
            time_masks=workloads.TIME_MASKS,
            time_width=workloads.TIME_WIDTH,
            max_time_share=workloads.MAX_TIME_SHARE,
        )
        chosen["batch_transforms"] = [masks]
    return chosen
