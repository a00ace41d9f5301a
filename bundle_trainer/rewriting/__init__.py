"""Rewrite a bundle's config for a run, by passes that each yield changes. None of the bundle's code runs."""

from bundle_trainer.rewriting import (
    boundary,
    cases,
    checks,
    ignoring,
    metrics,
    overrides,
    paths,
    ranks,
    repairs,
    statements,
    updates,
)
from bundle_trainer.rewriting.draft import Pass

PASSES: tuple[Pass, ...] = (
    paths.anchor_inputs,
    cases.inject_cases,
    repairs.repair_loading,
    ignoring.leave_out_ignored,
    ignoring.add_teacher,
    overrides.set_epochs,
    overrides.set_batch_size,
    overrides.set_lr,
    overrides.forgo_pretraining,
    metrics.score_patients,
    metrics.fit_columns,
    boundary.add_boundary_loss,
    updates.set_updates,
    paths.redirect_outputs,
    ranks.set_device,
    ranks.distribute,
    ranks.check_precision,
    cases.defer_caches,
    statements.add_steps,
    repairs.pad_small_images,
    checks.check_references,
    overrides.check_effect,
    checks.check_packages,
    checks.check_weights,
)
