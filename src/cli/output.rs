//! Results go to stdout, and problems to stderr.

use std::io::Write;

use console::style;
use serde::Serialize;

use crate::problem::{Problem, Problems};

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
    problems.0.iter().for_each(|problem| explain(style("error").red(), problem));
}

pub fn warning(problem: &Problem) {
    explain(style("warning").yellow(), problem);
}

fn explain(label: console::StyledObject<&str>, problem: &Problem) {
    eprintln!("{}: {}", label.bold().for_stderr(), problem.headline());
    if let Some(hint) = &problem.hint {
        eprintln!("  {}: {hint}", style("hint").cyan().for_stderr());
    }
}
