//! `kedge validate`

use std::process::ExitCode;

use clap::Args;
use serde_json::json;

use super::{Global, Outcome, output};
use crate::report::{Report, counted, escape_control, markdown};
use crate::source::{Checkout, find_keys, working_tree};
use kedge_base::problem::{Problem, Problems};
use kedge_model::{Desired, Tree};
use kedge_sops::Keys;
use kedge_spec::Validated;
use kedge_spec::renovate::{self, Versions};

#[derive(Args)]
pub struct Arguments {
    /// Also check each step from this Git revision, and print in Markdown what a merge would do
    #[arg(long, value_name = "REF")]
    base: Option<String>,
}

pub fn run(Arguments { base }: Arguments, global: &Global) -> Outcome {
    let tree = working_tree(&global.directory)?;
    let checkout = Checkout::around(&global.directory)?;
    let keys = find_keys()?;
    let as_markdown = base.is_some() && !global.json;
    let show = |label, problems: &[Problem]| {
        if !as_markdown {
            return;
        }
        for problem in problems {
            output::print(markdown::problem(label, problem));
        }
    };
    let Validated { outline, skipped } =
        kedge_spec::validate(&tree, &keys).inspect_err(|all| show("Error", &all.0))?;
    let outline = outline.unwrap_or_default();
    let versions = Versions {
        pins: &outline.pins,
        folder: &checkout.folder,
    };
    let mut warnings = outline.warnings.clone();
    let config = checkout.renovate_config()?;
    warnings.extend(renovate::missed_versions(config.as_ref(), versions, &tree));
    warnings.extend(config.as_ref().and_then(renovate::unused_managers));
    warnings.extend(checkout.ignored(&outline.files));
    let base = base
        .map(|revision| checkout.site_at(&revision))
        .transpose()?;
    let merge = base.map(|base| {
        merge(
            &base.unwrap_or_default(),
            (&tree, &outline, &skipped),
            &keys,
            &mut warnings,
        )
    });
    let is_valid = !merge.as_ref().is_some_and(Report::has_errors);
    let clusters = outline.clusters.len();
    let nodes = outline.nodes().count();
    if global.json {
        let mut result = json!({"valid": is_valid, "clusters": clusters, "nodes": nodes, "warnings": warnings, "skipped": skipped});
        if let Some(Report {
            changes, findings, ..
        }) = &merge
        {
            result["changes"] = json!(changes);
            result["findings"] = json!(findings);
        }
        output::json(&result);
    } else if let Some(merge) = &merge {
        output::print("## What a merge would do\n\n");
        show("Warning", &warnings);
        output::print(markdown::plan(merge));
        output::findings(merge);
    } else {
        for warning in warnings.iter() {
            output::warning(warning);
        }
        output::print(format!(
            "Valid: {}, {}.\n",
            counted(clusters, "cluster"),
            counted(nodes, "node")
        ));
        if !skipped.is_empty() {
            output::print(format!(
                "Without their age key, the secret values and MACs of these files were skipped: {}\n",
                escape_control(&skipped.join(", "))
            ));
        }
    }
    Ok(if is_valid {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

/// A base that is invalid only warns, or the commit that fixes it could not be merged.
fn merge(
    base: &Tree,
    (tree, head, skipped): (&Tree, &Desired, &[String]),
    keys: &Keys,
    warnings: &mut Vec<Problem>,
) -> Report {
    let before = if kedge_spec::is_site(base) {
        kedge_spec::validate(base, keys)
    } else {
        Ok(Validated::default())
    };
    let Validated {
        outline,
        skipped: skipped_before,
    } = match before {
        Ok(before) => before,
        Err(Problems(problems)) => {
            let why = problems.first().map(Problem::headline).unwrap_or_default();
            warnings.push(Problem::new(format!(
                "the base is invalid, so no step from it was checked: {why}"
            )));
            return Report::default();
        }
    };
    let sealed = std::collections::BTreeSet::from_iter(skipped.iter().chain(&skipped_before));
    let changed = sealed
        .into_iter()
        .filter(|path| base.files.get(*path) != tree.files.get(*path));
    let unseen = |path| {
        Problem::new(
            "has changed, and without its key the effect is unknown: it may include reboots",
        )
        .in_file(path)
    };
    warnings.extend(changed.map(unseen));
    Report::of_all(&kedge_plan::preview(&outline.unwrap_or_default(), head))
}
