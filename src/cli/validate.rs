//! `kedge validate`

use std::process::ExitCode;

use serde_json::json;

use super::{Global, Outcome, output};
use crate::report::{counted, inert};
use crate::source::{find_keys, working_tree};
use crate::spec::{self, Validated};

pub fn run(global: &Global) -> Outcome {
    let Validated { clusters, nodes, warnings, skipped } =
        spec::validate(&working_tree(&global.directory)?, &find_keys()?)?;
    if global.json {
        output::json(
            &json!({"valid": true, "clusters": clusters, "nodes": nodes, "warnings": warnings, "skipped": skipped}),
        );
        return Ok(ExitCode::SUCCESS);
    }
    warnings.iter().for_each(output::warning);
    output::print(format!("Valid: {}, {}.\n", counted(clusters, "cluster"), counted(nodes, "node")));
    if !skipped.is_empty() {
        output::print(format!(
            "Without their age key, the secret values and MACs of these files were skipped: {}\n",
            inert(&skipped.join(", "))
        ));
    }
    Ok(ExitCode::SUCCESS)
}
