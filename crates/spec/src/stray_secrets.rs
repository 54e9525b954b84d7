//! A `${kedge:secret:…}` that nothing fills in would reach a cluster or a VM as it is written, so it
//! is refused in whichever file it stands.

use std::collections::BTreeSet;

use crate::files::Files;
use kedge_base::problem::Problem;
use kedge_base::yaml::{Node, Value};

pub const OPENING: &str = "${kedge:";
const VARIABLE: &str = "${kedge:secret:";

/// For once the whole site has been read, from the files that are `used`.
pub fn find(files: &Files, used: &BTreeSet<String>) -> Vec<Problem> {
    let mut problems = Vec::new();
    let mut unparsed = used.clone();
    for (path, documents) in files.parsed_files() {
        unparsed.remove(&path);
        let mut lines = Vec::new();
        for document in documents.iter() {
            let is_filled = |key: &[&str]| {
                // Talos patches may be written in place, and have a check of their own.
                (path.starts_with("clusters/") && key.contains(&"patches"))
                    || files.is_filled(&path, key)
            };
            walk(document, &mut Vec::new(), &is_filled, &mut lines);
        }
        problems.extend(lines.into_iter().map(|line| refusal(&path, line)));
    }
    for path in unparsed {
        if !files.is_filled(&path, &[])
            && let Ok(Some(text)) = files.text(&path)
        {
            problems.extend(line_in(&path, &text).map(|line| refusal(&path, line)));
        }
    }
    problems
}

/// The first line of a file that has the variable, unless that is prose or a comment.
pub fn line_in(path: &str, text: &str) -> Option<u32> {
    if path.ends_with(".md") {
        return None;
    }
    let has_it = |line: &str| line.contains(VARIABLE) && !line.trim_start().starts_with('#');
    let mut lines = (1..).zip(text.lines());
    lines.find_map(|(number, line)| has_it(line).then_some(number))
}

fn refusal(path: &str, line: u32) -> Problem {
    let hint = "it works in Talos patches, in user data, and in a component's values, manifests, credentials \
        and the `data` of its `secrets`; some other keys take {secret: NAME}";
    Problem::new("a `${kedge:secret:…}` is not filled in here")
        .in_file(path)
        .at_line(line)
        .hint(hint)
}

fn walk<'a>(
    node: &'a Node,
    key: &mut Vec<&'a str>,
    is_filled: &dyn Fn(&[&str]) -> bool,
    lines: &mut Vec<u32>,
) {
    match &node.value {
        Value::Scalar(scalar) => {
            if scalar.text().contains(VARIABLE) && !is_filled(key) {
                lines.push(node.line);
            }
        }
        Value::List(items) => {
            for item in items.iter() {
                walk(item, key, is_filled, lines);
            }
        }
        Value::Map(map) => {
            for (name, child) in map.iter() {
                if name.contains(VARIABLE) && !is_filled(key) {
                    lines.push(child.line);
                }
                key.push(name);
                walk(child, key, is_filled, lines);
                key.pop();
            }
        }
    }
}
