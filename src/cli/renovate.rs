//! `kedge renovate`

use std::process::ExitCode;

use clap::Args;
use serde_json::json;

use super::{Global, Outcome, output};
use crate::report::counted;
use crate::source::{Checkout, find_keys, replace_file, working_tree};
use kedge_base::problem::Problem;
use kedge_spec::renovate::{self, Existing, Versions};

#[derive(Args)]
pub struct Arguments {
    /// Print the config, and write nothing
    #[arg(long)]
    print: bool,
}

pub fn run(Arguments { print }: Arguments, global: &Global) -> Outcome {
    let tree = working_tree(&global.directory)?;
    let checkout = Checkout::around(&global.directory)?;
    let outline = kedge_spec::validate(&tree, &find_keys()?)?.outline;
    let pins = outline
        .ok_or_else(|| Problem::new("kedge.yaml is encrypted, so this needs its age key"))?
        .pins;
    let versions = Versions {
        pins: &pins,
        folder: &checkout.folder,
    };
    let existing = checkout.renovate_config()?;
    let old = existing.as_ref().map(Existing::parse).transpose()?;
    let new = renovate::updated(old.clone(), versions);
    let path = existing.as_ref().map_or(renovate::FILES[0], |it| it.path);
    let text = renovate::text(&new);
    let is_changed = old.as_ref() != Some(&new);
    if print {
        output::print(text);
        return Ok(ExitCode::SUCCESS);
    }
    if is_changed && existing.is_some_and(|existing| !existing.is_plain_json()) {
        let problem = Problem::new("has comments or other JSON5, which rewriting it would lose")
            .in_file(path);
        return Err(problem
            .hint("copy `customManagers`, the rules described as `kedge: …` and any `regex` from `kedge renovate --print`, and remove any `regexManagers`")
            .into());
    }
    if is_changed {
        replace_file(&checkout.root.join(path), &text)?;
    }
    let written = Existing {
        path,
        content: text.into(),
    };
    let mut warnings = renovate::missed_versions(Some(&written), versions, &tree);
    let seen = pins.len().saturating_sub(warnings.len());
    warnings.extend(renovate::unused_managers(&written));
    let unread = renovate::unread_presets(&new);
    if let Some(old) = &old {
        warnings.extend(renovate::changed_lookups(old, &new));
    }
    if global.json {
        output::json(
            &json!({"file": path, "changed": is_changed, "versions": seen, "unreadPresets": unread, "warnings": warnings}),
        );
    } else {
        for warning in warnings.iter() {
            output::warning(warning);
        }
        let state = if is_changed {
            "is written"
        } else {
            "is up to date"
        };
        let doubt = if unread.is_empty() {
            String::new()
        } else {
            format!(
                ", unless a preset that kedge cannot read hides some: {}",
                unread.join(", ")
            )
        };
        output::print(format!(
            "{path} {state}: Renovate sees {}{doubt}.\n",
            counted(seen, "version")
        ));
    }
    Ok(ExitCode::SUCCESS)
}
