"""Show what a GPU can run and what to choose, and check a checkpoint's weights.

It prints the versions, the kernels, the attention backend and the memory plan. For this machine's GPU, or
[a card that you name](gpus.md#planning-for-a-card), it then lists each format and speed-up that fits. It recommends the
fastest row that adds at most one lossy setting, because how they combine on NVIDIA's weights is unmeasured.

The times are projections: the request's real code runs without data, and each operation is priced for the card. They
leave out Python's time, the solver, sound and action tokens, encoding the input, guardrails and writing the video.
Causal models get none. With `--gpu`, NVIDIA's other models need no download.

With `--model` or `-i`, and without `--dry-run` or `--gpu`, it also runs these checks, and exits with 1 if one fails:

- One small A16 step must lie within a relative L2 distance of 0.001 of diffusers' in float32, on the dequantized
  weights. In 16 bits, twice the distance of diffusers' own 16-bit step is allowed on top. diffusers holds one tensor at
  a time, up to 2.5 GB for Nano.
- For a repository or folder named `Cosmos3-Nano` or `Cosmos3-Nano-FP8`, the reasoner answers a question from NVIDIA's
  tests. NVIDIA's first token must lead by 2.4 in logits, half of its lead there. This has not run on real weights.
- A forward-dynamics or policy sample with `extra.golden_psnr_min` must reach that PSNR against its own `vision_path`
  video. The frames are scored before encoding, where NVIDIA's tests scored the saved MP4.
- An inverse-dynamics or policy sample with `extra.golden_mse_max` must stay within that mean squared error of
  `extra.golden_action_path`.

**On a quantized model**, it also says whether native steps and skipping are safe together. It makes a clip at A16, and
repeats each step natively with each rounding. It divides the error of the guided velocity by that velocity's true
change since the step before, and takes the median over the steps that your policy runs natively.

Up to 0.25 is safe, since predicting two steps ahead multiplies the error by 3.6. From 0.5 is not, since NVIDIA reports
flicker at an error of 1.2% and a change of 2%. **These limits have not been checked on NVIDIA's weights**, and NVIDIA
measured single passes. The verdict does not change the exit code. It costs three clips, which are at most 17 frames of
320x192 unless you give `-i`.
"""

import argparse

from cosmos3.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="stop after the plan; needs no weights")
    parser.add_argument("--gpu", metavar="NAME", help="answer for a card such as rtx4090, which need not be here")
    options.add_shared(parser, "--model", "--prompt", "--input")


def run(args: argparse.Namespace) -> int:
    from cosmos3.batch.samples import Faults, Resolver, load_samples
    from cosmos3.pipelines.modes import mode_of
    from cosmos3.pipelines.resolve import resolve_defaults
    from cosmos3.quant.cards import card_named
    from cosmos3.request.files import Sample
    from cosmos3.request.sources import ConfigSource
    from cosmos3.tools.doctor import advise, describe_machine, describe_run
    from cosmos3.tools.doctor.published import published

    if args.gpu is not None:
        card_named(args.gpu, "--gpu")
        args.device = args.gpu
    placement = options.placement(args)
    overrides = options.overrides(args, prompt=args.prompt)
    _print("Machine", describe_machine(placement))
    with Faults() as faults:
        samples = load_samples(args.input, faults) if args.input else [Sample(ConfigSource("the defaults"), "default")]
        checkpoint = published(args.model, args.revision, args.quantization) if placement.card and args.model else None
        checkpoint = checkpoint or options.checkpoint(args)
        resolver, name = Resolver(overrides, checkpoint.profile), checkpoint.source.name
        if not args.input and checkpoint.profile.lacks_control(overrides.config, overrides.flags):
            _print(name, {"request": "none, as it only follows a control video; give a sample with -i for a plan"})
            samples = []
        runs = faults.flat(samples, lambda sample: [(sample, request) for request in resolver(sample)])
        faults.each(runs, lambda run: _print(f"{name}, {run[1].name}", describe_run(checkpoint, placement, run[1])))
        if runs and not faults.messages:
            for line in advise(checkpoint, placement, runs[0][0], overrides, _request_flags(args)):
                print(line, flush=True)
        if args.dry_run or not placement.is_present or (args.model is None and not args.input):
            return 0

        from cosmos3.runtime.model import Model
        from cosmos3.tools.checks import Thresholds, compare_first_token, compare_with_diffusers, short_clip
        from cosmos3.tools.sensitivity import describe_step_errors, has_native_matmul, step_errors

        all_thresholds = faults.each(runs if args.input else [], lambda run: Thresholds.of(*run))

    model = Model(checkpoint, placement)
    checks = [compare_with_diffusers(model)]
    lacks = mode_of(resolve_defaults(ConfigSource("doctor"), "files", checkpoint.profile)).diffusers_lacks
    unchecked = {"not compared": f"{lacks}, which diffusers lacks"} if lacks else {}
    _print("One A16 step against diffusers", {checks[0].name: str(checks[0])} | unchecked)
    if first_token := compare_first_token(model):
        checks.append(first_token)
        _print("The reasoner's first token against NVIDIA's", {first_token.name: str(first_token)})
    if runs and has_native_matmul(checkpoint, placement.device):
        request = runs[0][1] if args.input else short_clip(runs[0][1], checkpoint)
        print(describe_step_errors(step_errors(model, request)), flush=True)
    for thresholds in all_thresholds:
        scores = thresholds.score(model)
        checks += scores
        _print(f"Thresholds of {thresholds.request.name}", {check.name: str(check) for check in scores} or {"none": ""})
    return 0 if all(check.passed for check in checks) else 1


def _request_flags(args: argparse.Namespace) -> list[str]:
    """The request as it was given, for a command that the user can paste."""
    words = [] if args.input or args.prompt else ["--prompt", "YOUR PROMPT"]
    words += ["-i", *args.input] if args.input else []
    for name in ("prompt", "config", "additional_config", "dtype", "max_memory", *options.FIELD_FLAGS):
        if getattr(args, name) is not None:
            words += [f"--{name.replace('_', '-')}", str(getattr(args, name))]
    for assignment in args.set:
        words += ["--set", assignment]
    words += ["--chunk-prompts", *args.chunk_prompts] if args.chunk_prompts else []
    return words + (["--sparse-attention"] if args.sparse_attention else [])


def _print(title: str, facts: dict[str, str]) -> None:
    print(title)
    for name, fact in facts.items():
        print(f"  {name:<20} {fact}".rstrip(), flush=True)
