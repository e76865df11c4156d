"""The steps of one diagnosis, in order: reference, half pass, causes, cure, check, evaluation."""

import dataclasses
import glob
import math
from typing import Any

import torch

from amp_zoo.diagnosis import advice
from amp_zoo.diagnosis.budget import OutOfTime
from amp_zoo.diagnosis.cure import Cure, find_cure
from amp_zoo.diagnosis.finding import Finding, Note
from amp_zoo.diagnosis.half_weights import explain_half_weights, trained_half_weights
from amp_zoo.diagnosis.locate import Damage, require_kernel
from amp_zoo.diagnosis.measure import WHOLE_GRADIENT, Comparison, Reference, Symptom
from amp_zoo.diagnosis.model_subject import ModelSubject
from amp_zoo.diagnosis.report import LARGE_ERROR, Report
from amp_zoo.diagnosis.search import Cause, Search
from amp_zoo.diagnosis.subject import Subject
from amp_zoo.diagnosis.trace import MeasurementError
from amp_zoo.diagnosis.trials import LOWEST_EXPONENT, USUAL_EXPONENT, Trial, Trials
from amp_zoo.diagnosis.values import dtype_name
from amp_zoo.errors import first_few
from amp_zoo.precision.cpu.emulation import emulation
from amp_zoo.precision.policy import require_dtype
from amp_zoo.probe.frames import error_text

_EVALUATION = "an evaluation pass"


class Investigation:
    """One diagnosis of one batch. It gathers the report as it goes, so it can stop at any time.

    Args:
        subject: The model and its objective.
        dtype: Of autocast. None takes that of the user's own autocast block, or else fp16.
        evaluates: Whether to compare an evaluation pass too.
    """

    def __init__(self, subject: Subject, dtype: torch.dtype | None, evaluates: bool) -> None:
        self.subject = subject
        self._budget = subject.budget
        self._dtype, self._evaluates = dtype, evaluates
        self._fields: dict[str, Any] = {}  # of the report
        self._searches: list[Search] = []
        self._half_weights: list[Finding] = []
        self.notes: list[Note] = []
        self.obstacle: str | None = None  # why there is no verdict, as a phrase
        self._examined: list[str] = []
        self._not_examined: list[str] = []
        self.symptom: Symptom | None = None  # of the first half pass
        self.first_loss: float | None = None  # likewise
        self._status = "inconclusive"
        self._exponent = 0  # of the loss scale in the latest plain pass

    @property
    def damages(self) -> list[Damage]:
        """The first damage of each cause that `report()` has found, in the findings' order."""
        return [cause.damages[0] for _, cause in self._causes()]

    def damages_like(self, first: Damage) -> list[Damage]:
        """Return all damages of the cause that begins with this one."""
        return next(x.damages for _, x in self._causes() if x.damages[0] is first)

    def is_healthy_now(self) -> bool:
        """Run the half pass once more, after the subject has been changed."""
        trials = Trials(self._searches[0].trials.reference)
        return trials.examine(trials.start).symptom is None

    def _causes(self) -> list[tuple[Search, Cause]]:
        return [
            (search, cause)
            for search in self._searches
            for cause in sorted(search.causes, key=lambda x: len(x.damages[0].earlier))
        ]

    def report(self) -> Report:
        self._budget.start_batch()
        try:
            self._investigate()
        except OutOfTime:
            limit, activity = self._budget.time_limit, self._budget.activity
            self.obstacle = f"the time limit of {limit:g} s ran out while {activity}"
            self.notes.insert(0, Note("time", f"T{self.obstacle[1:]}."))
        except MeasurementError as error:
            self.obstacle = f"the diagnoser could not go on while {self._budget.activity}: {error}"
            text = f"T{self.obstacle[1:]}. That is its own limit, and no fault of the model."
            self.notes.insert(0, Note("own_limit", text))
        findings = [
            _finding(x, search.trials.subject.sets_eval_mode) for search, x in self._causes()
        ]
        if findings:  # if it was stopped before the cure, the damaged modules are the best guess
            modules = dict.fromkeys(x.module for x in findings if x.module is not None)
            self._fields.setdefault("keep_fp32", list(map(glob.escape, modules)))
        findings = self._half_weights + findings
        if foreign_modules := sorted(self.subject.foreign_modules):
            self._not_examined.append(
                f"the weights of {first_few(foreign_modules)} (not handed over)"
            )
        status = "faulty" if findings else self._status
        return Report(
            status=status,  # type: ignore[arg-type]
            dtype=dtype_name(self._dtype or torch.float16),
            emulated=self.subject.device.type == "cpu" and emulation.is_on,
            passes=self._budget.passes,
            batches=int(status != "inconclusive"),
            findings=findings,
            notes=[x.text for x in self.notes],
            examined=self._examined,
            not_examined=self._not_examined,
            **self._fields,
        )

    def _investigate(self) -> None:
        self._budget.activity = "running the fp32 reference"
        reference = Reference(self.subject)
        own = self.subject.own_autocast
        self._dtype = self._dtype or (own.dtype if own.sets_the_region else None) or torch.float16
        # A recording has run in its dtype already, even bf16 on a card that only emulates it.
        model = self.subject if isinstance(self.subject, ModelSubject) else None
        if model:
            require_dtype(model.device, self._dtype)
        if reference.fault:
            self._status = "broken_in_fp32"
            self.obstacle = f"it fails in fp32 too, where {reference.fault.text}"
            text = f"In fp32, {reference.fault.text}. Look at the data, the weights and the loss."
            self.notes.append(Note("fp32", text))
            return
        reference = reference.for_dtype(self._dtype)
        self.notes += advice.on_the_reference(reference)
        if model and trained_half_weights(model.model):
            self._half_weights.append(explain_half_weights(model, reference))
            text = "All else in this report is about the model after model.float()."
            self.notes.append(Note("half_weights", text))
        reference.measure_noise()
        trials = Trials(reference)
        first = self._first_trial(trials)
        if first.symptom is None and not self._ran_in_half(first):
            return
        cure = self._cure(trials, first)
        self._record_final_pass(trials, cure.trial)
        if model and self._evaluates and self._fields["cured"]:
            self._evaluate(model, trials, cure)
        else:
            self._not_examined.append(_EVALUATION)
        if self._searches:
            damages = [x for cause in self._searches[0].causes for x in cause.damages]
            self.notes += advice.on_bf16(self._searches[0].trials, damages)
        self.notes += advice.on_noise(reference)
        self._measure_near_ties(reference)

    def _measure_near_ties(self, reference: Reference) -> None:
        """If near ties move the gradient far, see whether ordinary rounding flips as many."""
        own, plain = (self._fields.get(x) or 0 for x in ("gradient_error", "plain_gradient_error"))
        is_affordable = self._budget.affords(1, is_healthy=not self._searches)
        if plain > max(own, LARGE_ERROR) and is_affordable:
            free = reference.noisy_pass(follows=False)
            if free.fatal is None:
                self._fields["plain_noise_floor"] = free.errors[WHOLE_GRADIENT]

    def _first_trial(self, trials: Trials) -> Trial:
        """Run the model in half as it is, and record how far it is from fp32."""
        self._budget.activity = f"running in {dtype_name(trials.dtype)}"
        survey = self.subject.survey(trials.dtype)
        first = trials.examine(trials.start, survey.prepare)
        errors = {} if first.is_fatal else first.comparison.errors
        losses = {name: x for (kind, name), x in errors.items() if kind == "loss"}
        self._fields.update(
            gradient_error=errors.get(WHOLE_GRADIENT),
            noise_floor=min(trials.reference.floor(WHOLE_GRADIENT), 1e9),
            loss_errors={name: x for name, x in losses.items() if math.isfinite(x)},
            loss_dtypes={name: dtype_name(x) for name, x in first.outcome.loss_dtypes.items()},
            half_flops_share=first.outcome.trace.half_flops_fraction(),
            modules=survey.rows(),
        )
        exact = trials.reference.outcome
        zeros = [name for name in exact.outputs if trials.reference.is_mere_noise(name)]
        if zeros:
            self._not_examined.append(f"{first_few(zeros)} (0 or mere noise in fp32)")
        if exact.uncompared:
            self._not_examined.append(f"{first_few(exact.uncompared)} (no plain tensor)")
        outputs = len(exact.outputs) - len(zeros)
        self._examined.append(
            f"the loss, each parameter's gradient and {outputs} output{'s' * (outputs != 1)}"
        )
        require_kernel(trials, first)
        symptom = self.symptom = first.symptom
        self.first_loss = first.outcome.losses.get("loss")
        if symptom and symptom.kind in ("exception", "inaccurate"):
            plain = self._plain_pass(trials, [], first)
            self._record_plain_error(plain)
            if first.outcome.error and getattr(plain.fatal, "kind", None) != "exception":
                raise MeasurementError(
                    f"only its own pass raises {error_text(first.outcome.error)}"
                )
        if symptom:
            self._fields["symptom"] = symptom.text
        return first

    def _ran_in_half(self, trial: Trial) -> bool:
        """Return false if a disabled block in the user's code kept everything in fp32."""
        if any(call.makes_half for call in trial.outcome.trace.calls):
            return True
        if self.subject.own_autocast.has_doubtful_block:
            self._note_no_half(
                'Nothing ran in half. Your code enters a torch.autocast("cuda") that was built '
                "earlier, and without a GPU torch built it disabled. Build it inside loss_fn, or "
                "leave it out."
            )
            return False
        users_set = self.subject.users_set  # None for a task, whose code has no blocks
        is_users_doing = users_set is not None and "" not in users_set
        if self.subject.own_autocast.has_disabled_block and is_users_doing:
            self._note_no_half(
                "Nothing ran in half, as your code enters a disabled autocast block, such as one "
                "with enabled=torch.cuda.is_available(). Enable it for the diagnosis, which needs "
                "no GPU, or leave it out."
            )
            return False
        self._note_no_half("No op ran in half, so autocast neither harms nor helps here.")
        return True

    def _note_no_half(self, text: str) -> None:
        self.notes.append(Note("no_half", text))

    def _cure(self, trials: Trials, trial: Trial, kept: Cure | None = None) -> Cure:
        """Find the causes of the trial's symptom and a cure, and check that in a plain pass."""
        cure = kept or Cure([], trial, [])
        search = Search(trials, trial)
        self._fields["cured"] = False
        for is_last_round in (False, True):
            if search.trial.symptom:
                self._searches += [search] * (search not in self._searches)
                search.run()
                cure = find_cure(search, kept)
                self._fields["keep_fp32"] = cure.patterns
            if cure.trial.symptom:
                break
            plain = self._plain_pass(trials, cure.patterns, cure.trial)
            if plain.fatal is None:
                self._fields["cured"] = True
                if not self._searches:
                    self._record_plain_error(plain)
                break
            # Following fp32's choices can hide a NaN, so look again without that.
            search.trial = trials.examine(cure.trial.setup.with_(follows=False))
            if is_last_round or search.trial.symptom is None:
                self._status, self._fields["symptom"] = "inconclusive", plain.fatal.text
                text = (
                    f"In a plain autocast pass{' with that set' * bool(cure.patterns)}, "
                    f"{plain.fatal.text}. The cause of that was not found."
                )
                self.notes.append(Note("plain_pass", text))
                break
        if search.causes:
            damages = [x for cause in search.causes for x in cause.damages]
            self.notes += advice.on_the_causes(trials, damages, cure)
        if not search.is_complete:
            self._not_examined.append("whether the fp32 set hides another fault downstream")
        return cure

    def _plain_pass(self, trials: Trials, patterns: list[str], trial: Trial) -> Comparison:
        """Run what the user will run, at the loss scale that their scaler would have."""
        self._budget.activity = "checking with a plain autocast pass"
        self._exponent = _settled_exponent(trials, trial)
        plain = trials.run_plainly(patterns, self._exponent)
        is_infinite = getattr(plain.fatal, "kind", None) == "gradient_not_finite"
        if is_infinite and trials.scales_loss and self._exponent > LOWEST_EXPONENT:
            self._exponent -= 3  # with its own near ties, its gradients are a little different
            plain = trials.run_plainly(patterns, self._exponent)
        return plain

    def _record_plain_error(self, plain: Comparison) -> None:
        if plain.fatal is None:
            self._fields["plain_gradient_error"] = plain.errors.get(WHOLE_GRADIENT)

    def _record_final_pass(self, trials: Trials, trial: Trial) -> None:
        """Record how the training pass runs with the cure, or as it is if it needs none."""
        self._fields["half_flops_share"] = trial.outcome.trace.half_flops_fraction()
        if self._fields["cured"] and not self._searches:
            self._status = "healthy"
        if trials.scales_loss and self._fields["cured"]:
            scale = self._fields["loss_scale"] = 2.0**self._exponent
            if not 0 <= self._exponent <= USUAL_EXPONENT:
                self._status = self._status if self._searches else "needs_loss_scale"
                self.notes.append(Note("loss_scale", advice.on_the_loss_scale(scale)))

    def _evaluate(self, model: ModelSubject, training_trials: Trials, cure: Cure) -> None:
        """Compare the outputs in eval mode, where code such as NMS or decoding runs."""
        training = training_trials.reference
        if not any(training.outcome.modes or (x.training for x in self.subject.modules.values())):
            self._not_examined.append("training mode (the model is in eval mode)")
            return
        self._budget.activity = "running an evaluation pass"
        self._not_examined.append(_EVALUATION)
        reference = Reference(model.for_evaluation()).for_dtype(training.dtype)
        if (error := reference.outcome.error) and not reference.outcome.outputs:
            self._not_examined[-1] += f" (in eval mode, loss_fn raises {error_text(error)})"
            return
        trials = Trials(reference)
        setup = trials.start.with_(keep=cure.trial.setup.keep)
        trial = None
        if not reference.is_same_forward_as(training):
            # Usually the noise of the training pass will do, which saves a pass.
            borrowed = reference.with_noise_of(training)
            if training.is_noisy or borrowed.worst_symptom(trials.run(setup).comparison):
                reference.measure_noise()  # its own, which also tells the near ties from the rest
                trial = trials.examine(setup)
        self._not_examined.pop()
        self._examined.append(f"the outputs of {_EVALUATION}")
        if trial and trial.symptom:
            self._status = "inconclusive"  # until there is a finding
            self._fields.setdefault("symptom", trial.symptom.text)
            keep = self._cure(trials, trial, cure).trial.setup.keep
            if self._fields["cured"]:  # the larger set must work in training too
                self._fields["cured"] = False
                final = training_trials.examine(cure.trial.setup.with_(keep=keep))
                self._fields["cured"] = final.symptom is None
                self._fields["half_flops_share"] = final.outcome.trace.half_flops_fraction()


def _settled_exponent(trials: Trials, trial: Trial) -> int:
    """Return the exponent of GradScaler's first scale, or the nearest one that works."""
    if not trials.scales_loss or trial.is_fatal:
        return trial.setup.exponent
    return max(trial.setup.exponent, min(trial.highest_exponent(), USUAL_EXPONENT))


def _finding(cause: Cause, is_in_evaluation: bool) -> Finding:
    first, *others = cause.damages
    detail = f"{'Only in eval mode: ' * is_in_evaluation}{first.cause} {first.effect}".strip()
    elsewhere = [x.module for x in others if x.module not in (first.module, cause.module)]
    if cause.copies:
        names = first_few([x for x in cause.copies if x != first.module], 2)
        detail += f" This is not the only layer that it harms: the same line runs in {names}."
    elif elsewhere:
        names = first_few([x or "loss_fn" for x in dict.fromkeys(elsewhere)])
        detail += f" With that in fp32, the same happens in {names}."
    caller = str(first.caller) if first.caller else None
    return Finding.at(
        first.line, first.kind, detail, module=cause.module, op=first.op, caller=caller
    )


def merged(earlier: Report, later: Report, batch: int) -> Report:
    """Add to a report that of a later batch, which was diagnosed with the earlier set in force."""
    findings = [
        dataclasses.replace(x, detail=f"On batch {batch}: {x.detail}")
        for x in later.findings
        if (x.module, x.location) not in [(y.module, y.location) for y in earlier.findings]
    ]
    order = ["healthy", "needs_loss_scale", "inconclusive", "broken_in_fp32", "faulty"]
    new_notes = [x for x in later.notes if x not in earlier.notes] if not later.healthy else []
    left_out = [x for x in later.not_examined if x not in earlier.not_examined]
    scales = [x.loss_scale for x in (earlier, later) if x.loss_scale]
    return dataclasses.replace(
        earlier,
        status=max(earlier.status, later.status, key=order.index),
        passes=later.passes,
        batches=earlier.batches + later.batches,
        not_examined=earlier.not_examined + [f"on batch {batch}, {x}" for x in left_out],
        findings=earlier.findings + findings,
        keep_fp32=earlier.keep_fp32 + later.keep_fp32,
        cured=earlier.cured and later.cured,
        symptom=earlier.symptom or later.symptom,
        half_flops_share=later.half_flops_share if later.keep_fp32 else earlier.half_flops_share,
        loss_scale=min(scales, default=None),
        notes=earlier.notes + [f"On batch {batch}: {x}" for x in new_notes],
    )
