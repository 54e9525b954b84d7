//! The order that `after` asks for.

use crate::{Diagnostics, Source};
use kedge_model::Component;

pub fn sorted(
    cluster: &str,
    listed: &[String],
    mut waiting: Vec<(Component, Source)>,
    diagnostics: &mut Diagnostics,
) -> Option<Vec<Component>> {
    for (component, source) in &mut waiting {
        for name in component
            .after
            .extract_if(.., |name| !listed.contains(name))
        {
            if source.files.components().any(|known| known == name) {
                let message = format!(
                    "the cluster `{cluster}` does not list `{name}`, so nothing waits for it there"
                );
                diagnostics
                    .warnings
                    .insert(source.problem(&["after"], message));
            } else {
                let problem = source.problem(&["after"], format!("there is no component `{name}`"));
                diagnostics.add(problem.suggest(&name, source.files.components()));
            }
        }
    }
    let mut ordered = Vec::new();
    while !waiting.is_empty() {
        let needed_by = |position: usize| {
            waiting
                .iter()
                .position(|(other, _)| waiting[position].0.after.contains(&other.name))
        };
        if let Some(free) = (0..waiting.len()).find(|position| needed_by(*position).is_none()) {
            ordered.push(waiting.remove(free).0);
            continue;
        }
        // Each of those left needs another, so a walk this long ends inside a cycle.
        let walk = |start| std::iter::successors(Some(start), |position| needed_by(*position));
        let start = walk(0).nth(waiting.len())?;
        let cycle = [start].into_iter().chain(
            walk(start)
                .skip(1)
                .take_while(|position| *position != start),
        );
        let names: Vec<_> = cycle
            .chain([start])
            .map(|position| waiting[position].0.name.as_str())
            .collect();
        let problem = waiting[start].1.problem(
            &["after"],
            format!("there is a cycle: {}", names.join(" → ")),
        );
        diagnostics.add(problem.hint("remove one of these from an `after`"));
        return None;
    }
    Some(ordered)
}
