"""Compares a candidate with the model that is live: its interface, its answers on the same samples, and its speed."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from tritongen import progress
from tritongen.accuracy.judge import Judge
from tritongen.accuracy.metrics import Batch, Tally
from tritongen.benchmarking.speedup import compare_speed
from tritongen.comparison.changes import Thresholds
from tritongen.data.dataset import Dataset
from tritongen.data.label_choice import scored_outputs
from tritongen.data.sequences import marked
from tritongen.errors import BadInput, Failed, Unavailable
from tritongen.files.cache import scratch_folder
from tritongen.inference.loaded import LoadedModel
from tritongen.inference.loading import bring_up
from tritongen.inference.request_inputs import GENERATED_SAMPLES, RequestInputs
from tritongen.inference.under_test import ModelUnderTest
from tritongen.inference.wire import WireFormat
from tritongen.publishing.destination.copies import download
from tritongen.publishing.destination.history import StoredRelease
from tritongen.publishing.destination.reading import Destination, Published
from tritongen.publishing.live_verdicts import (
    classes_that_lost,
    decisions_changed,
    interface_difference,
    paired_accuracy,
    recorded_accuracy,
    recorded_speed,
)
from tritongen.publishing.publication import Publication
from tritongen.publishing.version_pairs import VersionPair, version_pairs
from tritongen.records.base import Status
from tritongen.records.checks import Bench, Metric, Tolerance
from tritongen.records.code import without_inputs
from tritongen.records.model import ModelRecord
from tritongen.records.releases import ClassLoss, LiveComparison, LiveDifference
from tritongen.records.results import MetricResult, ServedModel
from tritongen.repository.listing import StoredModel, list_models
from tritongen.repository.references import find_file
from tritongen.server.choice import choose_server
from tritongen.server.kinds import Server, ServerOptions
from tritongen.spec.schema import Settings

_BRIEF_SECONDS = 0.6
"""The `max_seconds` of a race that nobody set a limit for. It then ends within about three times that."""
SPEEDUP_BEYOND_NOISE = 0.8
"""On a shared machine, two servers with the same model can differ by more than 5% for the whole of a brief race."""


@dataclass
class _Measured:
    answers: list[LiveDifference] = field(default_factory=list)
    classes: list[ClassLoss] = field(default_factory=list)
    speed: LiveDifference | None = None
    interfaces: tuple[ServedModel, ServedModel] | None = None
    """As the servers report them, the live model's first."""


@dataclass(frozen=True)
class LiveGate:
    destination: Destination
    settings: Settings
    """The command's own, which can name other samples."""
    server_options: ServerOptions
    limits: Thresholds
    needs_samples: bool
    """If true, models without the user's samples are not served, instead of getting generated ones."""

    def compare(self, model: StoredModel, publication: Publication) -> Iterator[LiveComparison]:
        """Yield a comparison for the default version, and for each other version that changes."""
        pairs = list(version_pairs(model, publication))
        release = publication.changes[model.name].release
        for pair in pairs:
            if pair.is_default or pair.is_changed:
                comparison = self._compare_pair(pair, release)
                yield comparison.updated(version=pair.candidate.version if len(pairs) > 1 else None)

    def _compare_pair(self, pair: VersionPair, candidate: StoredRelease) -> LiveComparison:
        """Compare one pair of versions. The whole model's interface and speed are reported with its default version."""
        published = self.destination[pair.candidate.name]
        subject = ModelUnderTest(pair.candidate, self.settings)
        live = published.live
        assert live
        measured = self._measure(pair, subject, live, candidate) if pair.is_changed else _Measured()
        differences = measured.answers
        if pair.is_default:
            interfaces = measured.interfaces or (
                WireFormat(live.parsed).interface,
                WireFormat(candidate.parsed).interface,
            )
            class_names = _class_names(published, live), subject.class_names
            interface = interface_difference(interfaces, (live, candidate), class_names)
            differences = [interface, *differences, *filter(None, [measured.speed])]
        return LiveComparison(
            model=subject.name,
            live_version=pair.live_version,
            differences=tuple(differences),
            classes=tuple(measured.classes),
        )

    def _measure(
        self, pair: VersionPair, subject: ModelUnderTest, live: StoredRelease, candidate: StoredRelease
    ) -> _Measured:
        """Serve both. What cannot be measured here is taken from their records."""
        measured = _Measured(speed=recorded_speed(live, candidate, self.limits))
        left_out = list[str]()
        obstacle = "No labelled samples fit both."
        server = choose_server(self.server_options, [subject.stored])
        try:
            subjects, left_out = self._sample_sets(subject, live)
            with ExitStack() as stack:
                loaded, baseline = self._serve_both(subjects[0], pair.live_version, server, stack)
                # Triton may have completed the configs.
                measured.interfaces = baseline.wire.interface, loaded.wire.interface
                sides = [
                    replace(loaded, subject=samples, request_inputs=RequestInputs(samples, loaded.wire))
                    for samples in subjects
                ]
                measured.answers, measured.classes = self._answers(sides, baseline, live)
                if pair.is_default:
                    measured.speed = self._race(loaded, baseline, measured.speed)
        except (BadInput, Unavailable, Failed) as error:
            if self._is_about_given_files(error):
                raise
            obstacle = error.finding.message
        lacks_scores = live.is_scored and all(difference.aspect != "accuracy" for difference in measured.answers)
        if pair.is_default and (lacks_scores or not measured.answers):
            measured.answers.append(
                recorded_accuracy(live, candidate, self.limits, obstacle, is_retrain=pair.is_retrain)
            )
        elif not measured.answers:
            status: Status = "inconclusive" if pair.is_retrain else "not run"
            measured.answers.append(
                LiveDifference(aspect="accuracy", status=status, detail=f"It was not compared. {obstacle}")
            )
        if left_out:
            detail = (
                f"Left out, since only the destination's record names this code: {', '.join(left_out)}. "
                "To use it, name it in the spec."
            )
            measured.answers.append(LiveDifference(aspect="accuracy", status="not run", detail=detail))
        unmeasured = LiveDifference(aspect="speed", status="not run", detail=f"Speed was not compared. {obstacle}")
        return replace(measured, speed=measured.speed or unmeasured)

    def _sample_sets(self, subject: ModelUnderTest, live: StoredRelease) -> tuple[list[ModelUnderTest], list[str]]:
        """Return the candidate with its own samples, and with those that the live model was scored on, if they exist.

        So a candidate cannot pass by bringing fewer samples, no labels or another metric. Labelled samples that the
        command names replace both. Functions that only the live model names are left out, and are returned too.
        """
        model, record = subject.stored, live.record
        assert model.record
        is_here = record.data and all(find_file(file, model.folder) for file in (record.data, record.targets) if file)
        if not (live.is_scored and is_here):
            return [subject], []
        if self.settings.data and subject.data and subject.interface:
            inputs = subject.interface.client_inputs
            outputs = scored_outputs(subject.interface.client_outputs, subject.settings.metrics)
            first = next(Dataset(subject.data, inputs, subject.targets, outputs).labelled())
            if first.labels[0] is not None:
                return [subject], []
        known = {None, *(metric.function for metric in subject.settings.metrics)}
        left_out = [metric.function for metric in record.metrics if metric.function and metric.function not in known]
        with_live_samples = model.record.updated(
            data=record.data,
            data_function=record.data_function,
            preprocess=record.preprocess,
            targets=record.targets,
            metrics=tuple(metric for metric in record.metrics if metric.function in known),
        )
        if _data_of(record) == _data_of(model.record):  # Use the candidate's file, and not a copy that lies elsewhere.
            with_live_samples = with_live_samples.updated(data=model.record.data)
        on_live_samples = ModelUnderTest(replace(model, record=with_live_samples), Settings())
        samples = on_live_samples.data
        if samples and samples.is_code and _data_of(record) != _data_of(model.record):
            return [subject], [f"{samples.file.name}:{samples.function}", *left_out]
        has_others = model.record.data and _samples_of(model.record) != _samples_of(record)
        return [on_live_samples, subject] if has_others or self.settings.data or self.settings.targets else [
            on_live_samples
        ], left_out

    def _is_about_given_files(self, error: Exception) -> bool:
        return isinstance(error, BadInput) and bool(self.settings.data or self.settings.targets)

    def _serve_both(
        self, subject: ModelUnderTest, live_version: int, server: Server, stack: ExitStack
    ) -> tuple[LoadedModel, LoadedModel]:
        name = subject.name
        if subject.data is None and self.needs_samples:
            raise Unavailable("data-missing", name, "It has no samples.")
        if reason := server.obstacle(subject.stored):
            raise Unavailable("nothing-ran", name, f"It cannot run here, because {reason}.")
        copy = stack.enter_context(scratch_folder())
        with progress.step(f"Fetching the live {name}"):
            for part, release in self._with_members(subject.stored).items():
                # The live model gets the candidate's samples, and no function that its record names may run.
                harmless = release.updated(record=without_inputs(release.record))
                download(self.destination[part], harmless, copy)
        (newest,) = list_models(copy, [name])
        stored = replace(newest, chosen_version=live_version)
        live_server = choose_server(self.server_options, [stored])
        if reason := live_server.obstacle(stored):
            raise Unavailable("nothing-ran", name, f"The live model cannot run here, because {reason}.")
        candidate_endpoint = stack.enter_context(server.start(subject.stored.folder.parent, [subject.stored]))
        live_endpoint = stack.enter_context(live_server.start(copy, [stored]))
        candidate = stack.enter_context(bring_up(candidate_endpoint, subject, unload=False))
        settings = subject.settings.updated(data=None, targets=None, output_kinds={})
        loaded = stack.enter_context(bring_up(live_endpoint, ModelUnderTest(stored, settings), unload=False))
        return candidate, replace(loaded, request_inputs=candidate.request_inputs)

    def _with_members(self, model: StoredModel) -> dict[str, StoredRelease]:
        """Return what is live of the model and its steps. For a model that calls others, of every model."""
        releases = dict[str, StoredRelease]()
        pending = [(model.name, self.destination[model.name].live)]
        callees = list(self.destination) if model.makes_calls else []
        for part, release in pending:
            if release and part not in releases:
                releases[part] = release
                steps = release.steps.keys() & self.destination.keys()
                pending += [(step, self.destination[step].release(release.steps[step])) for step in steps]
                pending += [(callee, self.destination[callee].live) for callee in callees]
        return releases

    def _answers(
        self, sides: Sequence[LoadedModel], baseline: LoadedModel, live: StoredRelease
    ) -> tuple[list[LiveDifference], list[ClassLoss]]:
        """Compare the answers.

        `sides` is the candidate with each set of samples; unlabelled outputs are judged on all.
        """
        names = [name for name in sides[0].outputs.names if name in baseline.outputs.names]
        judged = [self._send_samples(candidate, baseline, names) for candidate in sides]
        tasks = [task for _, set_tasks in judged for task in set_tasks]
        least = max((proof.samples for proof in live.evidence if proof.scores), default=0)
        differences = [paired_accuracy(metric, result, self.limits, least) for metric, result in tasks]
        labelled = {name for metric, _ in tasks for name in _outputs_scored_by(metric, names)}
        for candidate, (judge, _) in zip(sides, judged, strict=True):
            samples = (
                f"{judge.samples} samples" if candidate.request_inputs.dataset else f"{judge.samples} generated samples"
            )
            differences += decisions_changed(judge.scores(), judge.estimates(), labelled, self.limits, samples)
        return differences, classes_that_lost([result for _, result in tasks])

    def _send_samples(
        self, candidate: LoadedModel, baseline: LoadedModel, names: list[str]
    ) -> tuple[Judge, list[tuple[Metric, MetricResult]]]:
        """Return the judge of their answers, and the task metrics."""
        subject, dataset = candidate.subject, candidate.request_inputs.dataset
        # A stated tolerance is about the source model, and would take the place of some estimates.
        judge = Judge(replace(candidate.outputs, names=names), replace(candidate.limits, tolerance=Tolerance()))
        tally = Tally.of(
            subject.name,
            subject.settings,
            subject.class_names,
            dataset.targets if dataset else None,
            fails_near_chance=False,
        )
        rows = min(candidate.request_inputs.usual_rows, baseline.wire.max_batch_size or 1)
        total = candidate.request_inputs.count(GENERATED_SAMPLES)
        with progress.step(f"Comparing {subject.name} with the live model", "samples") as update:
            batches = candidate.request_inputs.batches(rows, GENERATED_SAMPLES)
            for (feed, labels), mark in marked(batches, dataset if candidate.open_sequences else None):
                expected = baseline.infer(feed, mark=mark)
                answers = candidate.infer(feed, mark=mark)
                judge.add(feed, answers, expected)
                if dataset:
                    tally.add_reply(Batch(feed, answers, expected, labels), names)
                update(judge.samples, total)
        results = {result.name: result for result in tally.results()}
        tasks = [
            (metric, results[metric.label])
            for metric in tally.metrics or ()
            if metric.is_task and metric.label in results
        ]
        return judge, tasks

    def _race(self, candidate: LoadedModel, baseline: LoadedModel, recorded: LiveDifference | None) -> LiveDifference:
        """Measure both models in turns.

        Unless a limit was set or the records show a loss, it is brief and allows for noise.
        """
        subject, bench = candidate.subject, candidate.subject.settings.bench
        is_asked = self.limits.min_speedup != Thresholds.min_speedup or any(
            (bench.min_throughput, bench.max_p99_ms, bench.baseline, recorded and recorded.status == "failed")
        )
        least = self.limits.min_speedup if is_asked else SPEEDUP_BEYOND_NOISE
        load = Bench(shared_memory="none") if is_asked else Bench(shared_memory="none", max_seconds=_BRIEF_SECONDS)
        subject = replace(subject, given_settings=subject.given_settings.updated(bench=load))
        try:
            speedup = compare_speed(replace(candidate, subject=subject), baseline, least)
        except (BadInput, Unavailable, Failed) as error:
            detail = f"Speed was not compared. {error.finding.message}"
            return recorded or LiveDifference(aspect="speed", status="not run", detail=detail)
        low, high = speedup.interval
        detail = (
            f"Measured in turns, it has {speedup.ratio:.2f} times the live model's speed "
            f"(99%: {low:.2f} to {high:.2f}); {least:g} is required."
        )
        return LiveDifference(aspect="speed", status=speedup.status, detail=detail, is_advisory=not is_asked)


def _outputs_scored_by(metric: Metric, names: Sequence[str]) -> Sequence[str]:
    if metric.output:
        return [metric.output]
    if metric.kind == "map":
        return [metric.boxes, metric.scores, metric.classes] if metric.boxes in names else names
    return names if metric.kind == "custom" else names[:1]


def _data_of(record: ModelRecord) -> object:
    return record.data and record.data.digest, record.data_function


def _samples_of(record: ModelRecord) -> object:
    return _data_of(record), record.targets and record.targets.digest, record.preprocess, record.metrics


def _class_names(model: Published, release: StoredRelease) -> dict[str, list[str]]:
    files = {
        entry.name: entry.label_filename for entry in release.parsed.output if entry.label_filename in release.files
    }
    contents = {output: model.place.read(f"{model.name}/{name}") or b"" for output, name in files.items()}
    return {output: content.decode(errors="replace").splitlines() for output, content in contents.items()}
