//! The difference between two configs as a node shows it: both re-encoded, and nothing redacted.

use super::config::{Config, sorted};
use kedge_base::yaml::{self, Node};

const CONTEXT: usize = 3;

/// One hunk that spans every change, or nothing if there is none.
pub fn between(old: Option<&Config>, new: &Config) -> Option<String> {
    let old = old.map(encode).unwrap_or_default();
    let new = encode(new);
    if old == new {
        return None;
    }
    let old: Vec<_> = old.lines().collect();
    let new: Vec<_> = new.lines().collect();
    let head = old.iter().zip(&new).take_while(|(a, b)| a == b).count();
    let tail = old[head..]
        .iter()
        .rev()
        .zip(new[head..].iter().rev())
        .take_while(|(a, b)| a == b)
        .count();
    let before = &old[head.saturating_sub(CONTEXT)..head];
    let after = &old[old.len() - tail..][..tail.min(CONTEXT)];
    let removed = &old[head..old.len() - tail];
    let added = &new[head..new.len() - tail];
    let first = head - before.len() + 1;
    let kept = before.len() + after.len();
    let mut diff = format!(
        "--- a\n+++ b\n@@ -{first},{} +{first},{} @@\n",
        kept + removed.len(),
        kept + added.len()
    );
    for (sign, lines) in [(' ', before), ('-', removed), ('+', added), (' ', after)] {
        diff.extend(lines.iter().map(|line| format!("{sign}{line}\n")));
    }
    Some(diff)
}

fn encode(config: &Config) -> String {
    let documents = std::iter::once(&config.documents.legacy).chain(&config.documents.others);
    yaml::to_text(
        &documents
            .map(|document| Node::from(sorted(document)))
            .collect::<Vec<_>>(),
    )
    .to_string()
}
