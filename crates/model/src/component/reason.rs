//! An error of helm or Kubernetes, cut down to what an operator reads.

use std::sync::LazyLock;

use indexmap::IndexSet;
use regex::Regex;

/// Stands between the causes of one error. A terminal shows each on a line of its own.
pub const NEXT_CAUSE: &str = "; also: ";
const MOST_CAUSES: usize = 3;
/// A long cause keeps its start, which says where, and its end, which says why.
const HEAD: usize = 120;
const TAIL: usize = 140;

/// What only repeats the object, the value or the verb.
static NOISE: LazyLock<Regex> = LazyLock::new(|| {
    let patterns = [
        r#"cannot patch "[^"]*" with kind \w+: "#,
        r"server-side apply failed for object \S+ \S+ Kind=\w+: ",
        r"failed to create resource: ",
        r"\d+ errors? occurred:\s*\*",
        r#"(?:[A-Z]+ FAILED|Upgrade "[^"]*" failed|Release "[^"]*" failed): "#,
        r"Use --debug flag to render out invalid YAML",
    ];
    Regex::new(&patterns.join("|")).expect("a constant pattern")
});
/// A whole struct, as Go prints it.
static DUMP: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(Invalid value): [\w.\[\]]*\{.{40,}?\}: ").expect("a constant pattern")
});
/// Helm 3 and 4 join the errors of several objects in these ways.
static SEPARATOR: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r" && |\n\t\* |\n(?:server-side apply|conflict occurred)[^:]*: |; also: ")
        .expect("a constant pattern")
});

pub fn concise(error: &str) -> String {
    let causes: IndexSet<_> = SEPARATOR
        .split(error)
        .map(cause)
        .filter(|cause| !cause.is_empty() && !cause.ends_with(" occurred:"))
        .collect();
    list_causes(causes.into_iter().collect())
}

/// The first few, and how many more there are.
pub fn list_causes(mut causes: Vec<String>) -> String {
    // A count in place of one cause would save nothing.
    if causes.len() > MOST_CAUSES + 1 {
        let more = causes.len() - MOST_CAUSES;
        causes.truncate(MOST_CAUSES);
        causes.push(format!("{more} more"));
    }
    causes.join(NEXT_CAUSE)
}

fn cause(text: &str) -> String {
    let text = NOISE.replace_all(text, "");
    let text = DUMP.replace_all(&text, "$1: ");
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let letters: Vec<_> = text.chars().collect();
    if letters.len() <= HEAD + TAIL + " … ".chars().count() {
        return text;
    }
    let head = String::from_iter(&letters[..HEAD]);
    let tail = String::from_iter(&letters[letters.len() - TAIL..]);
    format!("{head} … {tail}")
}
