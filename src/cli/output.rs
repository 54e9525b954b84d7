//! Results go to stdout, and problems to stderr.

use std::io::Write;

use console::style;
use serde::Serialize;

use crate::report::{Report, escape_control, text};
use kedge_base::problem::{Problem, Problems};
use kedge_model::FindingKind;

/// Prints as is. A reader that has gone away, as `head` does, is no error.
pub fn print(text: impl AsRef<[u8]>) {
    let _ = std::io::stdout().write_all(text.as_ref());
}

pub fn json(value: &impl Serialize) {
    print(serde_json::to_string_pretty(value).expect("reports have a JSON form") + "\n");
}

pub fn errors(problems: &Problems, as_json: bool) {
    if as_json {
        return json(&serde_json::json!({ "errors": problems }));
    }
    for problem in problems.0.iter() {
        explain(style("error").red(), problem);
    }
}

pub fn warning(problem: &Problem) {
    explain(style("warning").yellow(), problem);
}

pub fn note(problem: &Problem) {
    explain(style("note").cyan(), problem);
}

pub fn findings(report: &Report) {
    for finding in &report.findings {
        let label = if finding.kind == FindingKind::Notice {
            style("warning").yellow()
        } else {
            style("error").red()
        };
        explain(label, &text::finding(finding));
    }
}

/// The changes on stdout, and the findings on stderr.
pub fn report(report: &Report, as_json: bool) {
    if as_json {
        return json(report);
    }
    print(text::plan(report));
    findings(report);
}

/// YAML as it is, or its documents as JSON: one on its own, or with `as_list` all in a list.
pub fn yaml(text: &str, as_json: bool, as_list: bool) -> Result<(), Problem> {
    if !as_json {
        print(text);
        return Ok(());
    }
    let documents: Vec<_> = kedge_base::yaml::documents(text)?
        .iter()
        .map(kedge_base::yaml::Node::expose_json)
        .collect();
    match &documents[..] {
        [document] if !as_list => json(document),
        _ => json(&documents),
    }
    Ok(())
}

fn explain(label: console::StyledObject<&str>, problem: &Problem) {
    eprintln!(
        "{}: {}",
        label.bold().for_stderr(),
        escape_control(&problem.headline()).replace(kedge_model::NEXT_CAUSE, "\n  also: ")
    );
    if let Some(hint) = &problem.hint {
        eprintln!(
            "  {}: {}",
            style("hint").cyan().for_stderr(),
            escape_control(hint)
        );
    }
}
