"""Compares a candidate with the model that is live: its interface, its answers on the same samples, and its speed."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

from tritongen import progress
from tritongen.accuracy.judge import Judge
from tritongen.accuracy.metrics import Batch, Tally
from tritongen.benchmarking.speedup import compare_speed
from tritongen.comparison.changes import Thresholds
from tritongen.comparison.live import (
    classes_that_lost,
    decisions_changed,
    interface_difference,
    paired_accuracy,
    recorded_accuracy,
    recorded_speed,
)
from tritongen.data.dataset import Dataset
from tritongen.data.sequences import marked
from tritongen.errors import BadInput, Failed, Unavailable
from tritongen.files.cache import scratch_folder
from tritongen.inference.loaded import LoadedModel
from tritongen.inference.loading import bring_up
from tritongen.inference.traffic import GENERATED_SAMPLES, Traffic
from tritongen.inference.under_test import ModelUnderTest
from tritongen.inference.wire import Wire
from tritongen.records.model import ModelRecord
from tritongen.records.releases import ClassLoss, LiveComparison, LiveDifference
from tritongen.releasing.copies import download
from tritongen.releasing.destination import Destination, Published
from tritongen.releasing.history import StoredRelease
from tritongen.repository.listing import StoredModel, list_models
from tritongen.repository.references import find_file
from tritongen.server.choice import choose_server
from tritongen.server.kinds import Server, ServerOptions
from tritongen.spec.schema import Settings


@dataclass(frozen=True)
class LiveGate:
    destination: Destination
    settings: Settings
    """The command's own, which can name other samples."""
    server_options: ServerOptions
    limits: Thresholds
    needs_samples: bool
    """Without the user's samples, should the models be left unserved, instead of getting generated ones?"""

    def compare(self, model: StoredModel, candidate: StoredRelease) -> LiveComparison:
        there = self.destination[model.name]
        live = there.live
        assert live
        subject, interfaces = (
            ModelUnderTest(model, self.settings),
            (Wire(live.parsed).interface, Wire(candidate.parsed).interface),
        )
        speed = recorded_speed(live, candidate, self.limits)
        differences, classes, obstacle = list[LiveDifference](), list[ClassLoss](), "No labelled samples fit both."
        server = choose_server(self.server_options, [model])
        try:
            subjects = self._sample_sets(subject, live)
            with ExitStack() as stack:
                ours, theirs = self._serve_both(subjects[0], server, stack)
                interfaces = theirs.wire.interface, ours.wire.interface  # Triton may have completed the configs.
                for samples in subjects:
                    found, lost = self._answers(
                        replace(ours, subject=samples, traffic=Traffic(samples, ours.wire)), theirs, live
                    )
                    differences, classes = [*differences, *found], classes or lost
                if speed and speed.status != "passed":  # The two records are of different times, and machines drift.
                    speed = self._race(ours, theirs)
        except (BadInput, Unavailable, Failed) as error:
            if self._is_about_given_files(error):
                raise
            obstacle = error.finding.message
        if not differences or (live.is_scored and all(difference.aspect != "accuracy" for difference in differences)):
            differences.append(recorded_accuracy(live, candidate, self.limits, obstacle))
        class_names = _class_names(there, live), subject.class_names
        interface = interface_difference(interfaces, (live, candidate), class_names)
        return LiveComparison(
            model=model.name,
            live_version=max(live.versions),
            differences=(interface, *differences, *filter(None, [speed])),
            classes=tuple(classes),
        )

    def _sample_sets(self, subject: ModelUnderTest, live: StoredRelease) -> list[ModelUnderTest]:
        """The candidate with its own samples, and with those that the live model was scored on, if they are still here.

        So a candidate cannot pass by bringing fewer samples, no labels or another metric. Labelled samples that the
        command names replace both.
        """
        model, record = subject.stored, live.record
        assert model.record
        fields = {key: getattr(record, key) for key in ("data", "data_function", "preprocess", "targets", "metrics")}
        is_here = record.data and all(find_file(file, model.folder) for file in (record.data, record.targets) if file)
        if not (live.is_scored and is_here):
            return [subject]
        if self.settings.data and subject.data and subject.interface:
            first = next(Dataset(subject.data, subject.interface.client_inputs, subject.targets).labelled())
            if first.labels[0] is not None:
                return [subject]
        theirs = ModelUnderTest(replace(model, record=model.record.model_copy(update=fields)), Settings())
        has_others = model.record.data and _samples_of(model.record) != _samples_of(record)
        return [theirs, subject] if has_others or self.settings.data or self.settings.targets else [theirs]

    def _is_about_given_files(self, error: Exception) -> bool:
        return isinstance(error, BadInput) and bool(self.settings.data or self.settings.targets)

    def _serve_both(self, subject: ModelUnderTest, server: Server, stack: ExitStack) -> tuple[LoadedModel, LoadedModel]:
        name = subject.name
        if subject.data is None and self.needs_samples:
            raise Unavailable("data-missing", name, "It has no samples.")
        if reason := server.obstacle(subject.stored):
            raise Unavailable("nothing-ran", name, f"It cannot run here, because {reason}.")
        copy = stack.enter_context(scratch_folder())
        with progress.step(f"Fetching the live {name}"):
            for part, release in self._with_members(subject.stored).items():
                download(self.destination[part], release, copy)
        (stored,) = list_models(copy, [name])
        their_server = choose_server(self.server_options, [stored])
        if reason := their_server.obstacle(stored):
            raise Unavailable("nothing-ran", name, f"The live model cannot run here, because {reason}.")
        ours = stack.enter_context(server.start(subject.stored.folder.parent, [subject.stored]))
        theirs = stack.enter_context(their_server.start(copy, [stored]))
        candidate = stack.enter_context(bring_up(ours, subject, unload=False))
        # The live model gets the candidate's samples, and its own may be gone.
        assert stored.record
        record = stored.record.model_copy(update=dict.fromkeys(("data", "targets", "expected")))
        settings = subject.settings.model_copy(update={"data": None, "targets": None, "output_kinds": {}})
        loaded = stack.enter_context(
            bring_up(theirs, ModelUnderTest(replace(stored, record=record), settings), unload=False)
        )
        return candidate, replace(loaded, traffic=candidate.traffic)

    def _with_members(self, model: StoredModel) -> dict[str, StoredRelease]:
        """Return what is live of the model and its steps. For a model that calls others, of every model."""
        releases, pending = dict[str, StoredRelease](), [(model.name, self.destination[model.name].live)]
        callees = list(self.destination) if model.makes_calls else []
        for part, release in pending:
            if release and part not in releases:
                releases[part] = release
                steps = release.steps.keys() & self.destination.keys()
                pending += [(step, self.destination[step].release(release.steps[step])) for step in steps]
                pending += [(callee, self.destination[callee].live) for callee in callees]
        return releases

    def _answers(
        self, ours: LoadedModel, theirs: LoadedModel, live: StoredRelease
    ) -> tuple[list[LiveDifference], list[ClassLoss]]:
        subject, dataset = ours.subject, ours.traffic.dataset
        names = [name for name in ours.outputs.names if name in theirs.outputs.names]
        judge = Judge(replace(ours.outputs, names=names), ours.limits)
        tally = Tally.of(
            subject.name,
            subject.settings,
            subject.class_names,
            dataset.targets if dataset else None,
            fails_near_chance=False,
        )
        rows, total = (
            min(ours.traffic.usual_rows, theirs.wire.max_batch_size or 1),
            ours.traffic.count(GENERATED_SAMPLES),
        )
        with progress.step(f"Comparing {subject.name} with the live model", "samples") as update:
            batches = ours.traffic.batches(rows, GENERATED_SAMPLES)
            for (feed, labels), mark in marked(batches, dataset if ours.open_sequences else None):
                expected = theirs.infer(feed, mark=mark)
                found = ours.infer(feed, mark=mark)
                judge.add(feed, found, expected)
                if dataset:
                    tally.add_reply(Batch(feed, found, expected, labels), names)
                update(judge.samples, total)
        results = {result.name: result for result in tally.results()}
        tasks = [
            (metric, results[metric.label])
            for metric in tally.metrics or ()
            if metric.is_task and metric.label in results
        ]
        least = max((proof.samples for proof in live.evidence if proof.scores), default=0)
        differences = [paired_accuracy(metric, result, self.limits, least) for metric, result in tasks]
        differences += decisions_changed(judge.scores(), judge.samples, is_generated=dataset is None)
        return differences, classes_that_lost([result for _, result in tasks])

    def _race(self, ours: LoadedModel, theirs: LoadedModel) -> LiveDifference:
        speedup = compare_speed(ours, theirs, self.limits.min_speedup)
        detail = "Measured in turns, it has {:.2f} times the live model's throughput (99%: {:.2f} to {:.2f}); ".format(
            speedup.ratio, *speedup.interval
        )
        return LiveDifference(
            aspect="speed", status=speedup.status, detail=f"{detail}{self.limits.min_speedup:g} is required."
        )


def _samples_of(record: ModelRecord) -> object:
    digests = [file and file.digest for file in (record.data, record.targets)]
    return digests, record.data_function, record.preprocess, record.metrics


def _class_names(model: Published, release: StoredRelease) -> dict[str, list[str]]:
    files = {
        entry.name: entry.label_filename for entry in release.parsed.output if entry.label_filename in release.files
    }
    contents = {output: model.place.read(f"{model.name}/{name}") or b"" for output, name in files.items()}
    return {output: content.decode(errors="replace").splitlines() for output, content in contents.items()}
