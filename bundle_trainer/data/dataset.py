"""The cases of `--data` with their measured facts, listed and read once."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from bundle_trainer.data.case import Case, Finding, Listing, Split, finding_lines
from bundle_trainer.data.channels.naming import Channels, Naming, name_channels
from bundle_trainer.data.channels.ordering import declared_columns
from bundle_trainer.data.checks.check import Check, check_split
from bundle_trainer.data.checks.survey import Survey, SurveyRequest
from bundle_trainer.data.columns import KIND_OF_TASK, guess_kind
from bundle_trainer.data.expectations import Expectations
from bundle_trainer.data.gather import gather_split, join
from bundle_trainer.data.groups import name_apart
from bundle_trainer.data.identities import dicom_facts
from bundle_trainer.data.labels import LabelKind
from bundle_trainer.data.layouts.images import find_images
from bundle_trainer.data.layouts.recognise import read_source
from bundle_trainer.data.layouts.tables import UnclearImageColumn
from bundle_trainer.data.names import main_path, paths
from bundle_trainer.data.numbered import as_numbered, refuse_classes
from bundle_trainer.data.seen_scans import SeenScans
from bundle_trainer.data.side_tables import forget_side_tables
from bundle_trainer.data.sidecars import with_folds_beside
from bundle_trainer.data.sides import side_within, sides_of_sources
from bundle_trainer.data.splits import sample
from bundle_trainer.data.unlabelled import of_other_patients, unlike, with_more, with_only, without_label
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.extras import MissingExtra
from bundle_trainer.settings import Settings
from bundle_trainer.settings.groups import GROUP_OF, CaseSettings
from bundle_trainer.wording import plural

# A planner learns little more from the anatomy of further cases.
_MOST_STUDIED = 100
_DIVIDING = ("val_data", "val_split", "fold", "folds", "split_seed", "limit")
# The settings that tell what the cases are, whichever side they are on.
_READING = {"task", *(name for name, group in GROUP_OF.items() if group is CaseSettings and name not in _DIVIDING)}
_NO_BUNDLE = Expectations()


def _images(case: Case) -> tuple[str, ...]:
    return tuple(paths(case.fields.get("image")))


class DataError(InputError):
    """The check found errors. `check` holds every finding."""

    def __init__(self, check: Check, verb: str = "train") -> None:
        listing = "".join(f"\n  {line}" for line in finding_lines(check.findings, "error"))
        found = plural(len(check.errors), "error")
        remedy = f"Fix that, or pass --no-check to {verb} regardless."
        if 2 * len({one.case for one in check.errors}) <= len(check.split.train + check.split.val) and all(
            one.case and one.kind != "group on both sides" for one in check.errors
        ):
            remedy = f"Fix that, leave those cases out with --skip-bad, or pass --no-check to {verb} regardless."
        super().__init__(f"The data has {found}:{listing}\n{remedy}")
        self.check = check
        self.details = check.to_json()


@dataclass(frozen=True)
class Dataset:
    """A command makes one and passes it on. It lists a source, or reads a case, when that is first needed.

    `channels` are those of a trained model that the cases are for, and `section` is `--split`.
    `declared` names the channels of a bundle that is to train on them. Unless the sources are taken `as_given`,
    one that is named for validation or testing is that. The cases of an `earlier` run keep their sides, as do the
    scans that the starting weights have `seen`. A command that `needs_score` validates however few the masks are.
    """

    settings: Settings
    channels: Channels | None = None
    section: str | None = None
    declared: Naming = ()
    as_given: bool = False
    earlier: Split | None = None
    seen: SeenScans = field(default_factory=SeenScans)
    needs_score: bool = False
    _listings: dict[object, Listing] = field(default_factory=dict, repr=False)
    _survey: Survey = field(default_factory=Survey, repr=False)
    _wholes: list[tuple[object, Check]] = field(default_factory=list, repr=False)

    def under(self, settings: Settings, declared: Naming | None = None) -> "Dataset":
        """Return the cases as a fold, a trial or their own description sees them. What has been read is shared."""
        return replace(self, settings=settings, declared=self.declared if declared is None else declared)

    def label_kind(self) -> LabelKind | None:
        """Return what `--task` makes of the labels, or else what they plainly are. Masks have no kind."""
        settings = self.settings
        if settings.task:
            return KIND_OF_TASK.get(settings.task)
        listing = join([self._divided(settings.data), self._listed(settings.val_data)], skip_bad=False)
        return guess_kind(listing.cases, listing.columns, settings.ignore_label)

    def split(
        self,
        expected: Expectations = _NO_BUNDLE,
        *,
        validate: bool = True,
        known: Mapping[int, str] | None = None,
        studies: bool = False,
    ) -> Split:
        """Return the cases on their sides, less the `faults`. Without `validate`, all of `--data` trains.

        `known` are the bundle's classes. Where the data names the same ones, they keep the bundle's numbers.
        """
        return self.gathered(expected, validate, known, self.faults(expected, known, studies))

    def check(self, split: Split, expected: Expectations, studies: bool = False) -> Check:
        """Judge a split of these cases. One that `studies` also measures the anatomy, for a planner."""
        studied = {case.name for case in sample(split.train, _MOST_STUDIED, seed=0)} if studies else set()
        return check_split(split, self.settings, as_numbered(expected, self.settings), self._survey, studied)

    def whole(
        self,
        expected: Expectations,
        known: Mapping[int, str] | None = None,
        without: tuple[Finding, ...] = (),
        studies: bool = False,
    ) -> Check:
        """Judge all cases as one side. That is the same for every fold and seed, so it is done once."""
        sources = (
            *(path for path, side in self._sides(self.settings.data).items() if side != "test"),
            *self.settings.val_data,
        )
        settings = Settings(**self.settings.model_dump(include=_READING) | {"data": sources})
        question = settings, expected, known, without, studies
        for asked, check in self._wholes:
            if asked == question:
                return check
        pooled = replace(self.under(settings), as_given=True)
        check = pooled.check(pooled.gathered(expected, False, known, without), expected, studies)
        self._wholes.append((question, check))
        return check

    def faults(
        self, expected: Expectations, known: Mapping[int, str] | None = None, studies: bool = False
    ) -> tuple[Finding, ...]:
        """Return why `--skip-bad` leaves cases out. A second copy of a scan is a reason: a split might part the two."""
        if not self.settings.skip_bad:
            return ()
        whole = self.whole(expected, known, studies=studies).split
        faults = [one for one in whole.findings if one.case and (one.severity == "error" or one.kind == "repeat")]
        # A file without a partner, or a row without an image, never became a case.
        faulty = {one.case for one in faults}
        if 2 * len(faulty) > len(names := faulty | {case.name for case in whole.cases}):
            lines = finding_lines((replace(one, severity="error") for one in faults), "error")
            raise InputError(
                f"{len(faulty):,} of {plural(len(names), 'case')} are faulty, and --skip-bad leaves out at most half:"
                + "".join(f"\n  {line}" for line in lines)
            )
        return tuple(faults)

    def gathered(
        self, expected: Expectations, validate: bool, known: Mapping[int, str] | None, faults: tuple[Finding, ...]
    ) -> Split:
        """Return the split of the cases without these faults, with a warning for each that is left out."""
        settings, faulty = self.settings, {str(fault.case) for fault in faults}
        expected = as_numbered(expected, settings)
        given, apart = self._divided(settings.data), self._listed(settings.val_data)
        more = self._unlabelled(given)
        tested = self._tested(given, more)
        split = gather_split(
            given,
            apart,
            settings,
            expected,
            validate=validate,
            known=known,
            without=faulty,
            scored=bool(self.channels),
            more=more,
            tested=tested,
            earlier=self._earlier_among([*given.cases, *apart.cases]) if validate else self.earlier,
            needs_score=self.needs_score,
        )
        forget_side_tables()
        if expected.labels.numbered:
            refuse_classes(split)
        split = with_only(split, self._unlike(split.unlabelled, tested), "with the voxels of a test case")
        told = [Finding("warning", one.case, f"Left out. {one.message}", f"skipped {one.kind}") for one in faults]
        rest = [finding for finding in split.findings if finding.case not in faulty]
        return replace(split, findings=(*told, *rest), skipped=faults)

    def listed(self) -> list[Case]:
        """Return the cases of `--data` as they are listed: not yet grouped, split or read."""
        return name_apart(self._divided(self.settings.data).cases)

    def without_masks(self) -> list[Case]:
        """Return the scans of `--data` and `--unlabelled` that have no mask yet, and are of no test patient."""
        given = self._divided(self.settings.data)
        tested = self._tested(given, more := self._unlabelled(given))
        labelled = [case for case in given.cases if case.fields.get("label")]
        scans = [without_label(case) for case in name_apart(given.cases) if not case.fields.get("label")]
        scans = of_other_patients(with_more(scans, more, labelled), tested, self.settings, None)
        return list(self._unlike(scans, [*labelled, *tested]))

    def _unlike(self, scans: Sequence[Case], others: Sequence[Case]) -> tuple[Case, ...]:
        if not (scans and others):
            return tuple(scans)
        contents = self._contents([*scans, *others])
        return unlike(scans, others, lambda case: contents.get(_images(case)))

    def _earlier_among(self, cases: Sequence[Case]) -> Split | None:
        """Return the sides that are to be kept. Weights that have seen none of these cases prescribe none."""
        if not self.seen:
            return self.earlier
        contents = {}
        with suppress(MissingExtra):  # The bundle may read such files itself.
            contents = self._contents(cases)
        named = name_apart(cases)
        found = self.seen.found_again(self.earlier or Split(), named, [contents.get(_images(case)) for case in named])
        return found if self.earlier or found.train or found.val else None

    def _contents(self, cases: Sequence[Case]) -> dict[tuple[str, ...], str | None]:
        files = list(filter(None, dict.fromkeys(map(_images, cases))))
        requests = [SurveyRequest({"image": list(own)}, [], self.settings.align_images) for own in files]
        images = (facts.images.get("image") for facts in self._survey.facts_of(requests, {}, False))
        return {own: image.content for own, image in zip(files, images, strict=True) if image}

    def _unlabelled(self, given: Listing) -> tuple[Case, ...]:
        """Return the scans of `--unlabelled`, with the channels of the labelled cases."""
        settings = self.settings
        if isinstance(sources := settings.unlabelled, str) or not sources:
            return ()
        if not any(paths(case.fields.get("label")) for case in given.cases):
            raise InputError("--unlabelled adds scans to cases that have masks, and --data has none. Drop it.")
        if (key := ("unlabelled", sources, settings.images)) not in self._listings:
            channels = Channels(namings=name_channels(given.cases, settings.images), images=settings.images)
            self._listings[key] = found = find_images(Settings.gather(data=sources), channels)
            if errors := finding_lines(found.findings, "error"):
                raise InputError("\n".join(errors))
        cases = self._listings[key].cases
        below = (
            [Path(file).relative_to(root).parent.parts for root in sources if Path(file).is_relative_to(root)]
            for file in (str(main_path(case.fields)) for case in cases)
        )
        return tuple(
            case
            for case, folders in zip(cases, below, strict=True)
            if not any(side_within(name) in ("val", "test") for parts in folders for name in parts)
        )

    def _tested(self, given: Listing, more: Sequence[Case]) -> list[Case]:
        """Return the test cases, if any scan lacks a mask. One that `--unlabelled` names needs a mask to count."""
        if not given.tests or not (more or any("label" not in case.fields for case in given.cases)):
            return []
        tested = [*given.tested, *(case for source in self.settings.data for case in self._test_section(source).cases)]
        named = {main_path(case.fields) for case in more}
        return [case for case in tested if "label" in case.fields or main_path(case.fields) not in named]

    def _test_section(self, source: Path) -> Listing:
        if (key := ("test", source, self.settings.images, self.settings.labels)) not in self._listings:
            self._listings[key] = Listing()
            with suppress(InputError):  # The source has no test cases.
                self._listings[key] = read_source(source, self.settings, section="test")
        return self._listings[key]

    def _sides(self, sources: Sequence[Path]) -> dict[Path, str | None]:
        are_named = self.section or not (self.as_given or self.channels)
        return dict(zip(sources, sides_of_sources(sources) if are_named else [None] * len(sources), strict=True))

    def _divided(self, sources: Sequence[Path]) -> Listing:
        sides = self._sides(sources)
        if self.section and self.section in sides.values():
            named = (
                read_source(path, self.settings, self.channels) for path, side in sides.items() if side == self.section
            )
            return join([replace(own, headers=dicom_facts(own.cases)) for own in named], self.settings.skip_bad)
        listings, has_folds = [], self.settings.fold is not None or self.settings.folds
        for source, side in sides.items():
            own = self._folded(source) if has_folds and side != "test" else self._listing(source)
            if side == "val":
                own = replace(own, held_out=frozenset(range(len(own.cases))))
            listings.append(Listing(tests=len(own.cases), tested=own.cases) if side == "test" else own)
        return join(listings, self.settings.skip_bad)

    def _listed(self, sources: Sequence[Path]) -> Listing:
        return join([self._listing(source) for source in dict.fromkeys(sources)], self.settings.skip_bad)

    def _folded(self, source: Path) -> Listing:
        if (key := ("folds", source, self.settings.images, self.settings.labels, self.declared)) not in self._listings:
            self._listings[key] = with_folds_beside(self._listing(source), source)
        return self._listings[key]

    def _listing(self, source: Path) -> Listing:
        if (key := (source, self.settings.images, self.settings.labels, self.declared)) not in self._listings:
            listing = self._read(source)
            self._listings[key] = replace(listing, headers=dicom_facts(listing.cases))
        return self._listings[key]

    def _read(self, source: Path) -> Listing:
        try:
            listing = read_source(source, self.settings, self.channels, self.section)
        except UnclearImageColumn as unclear:
            if columns := declared_columns(unclear.columns, self.declared):
                emit("notice", f"The images are in the columns of the bundle's channels: {', '.join(columns)}.")
                return read_source(source, self.settings.replace(images=columns), self.channels, self.section)
            if len(self.declared) > 1:
                raise InputError(f"{unclear} The bundle takes {', '.join(self.declared)}, in this order.") from None
            raise
        except InputError:
            if joined := self._by_declared_names(source):
                return joined
            raise
        is_single = all(len(paths(case.fields.get("image"))) == 1 for case in listing.cases)
        return (is_single and self._by_declared_names(source)) or listing

    def _by_declared_names(self, source: Path) -> Listing | None:
        """Return the cases that the names of the bundle's channels find in place of `--images`, if that is all well."""
        if len(self.declared) > 1 and not (self.settings.images or self.channels):
            with suppress(InputError):
                found = read_source(source, self.settings.replace(images=self.declared), None, self.section)
                return found if found.cases and all(one.severity != "error" for one in found.findings) else None
        return None
