//! Applies a strategic-merge patch, document by document.

use std::collections::BTreeMap;

use super::{Draft, delete, merge};
use crate::document::{self, Id, LEGACY};
use crate::{Feature, Origin, schema};
use kedge_base::problem::Problem;
use kedge_base::yaml::{Node, Value};

/// What is wrong with a document whatever it is applied to.
pub fn check(document: &Node, origin: Origin, problems: &mut Vec<Problem>) {
    find_escaped_directives(document, problems);
    if document.as_list().is_some() {
        let problem = Problem::new("a JSON6902 patch must be the only document in its file");
        problems.push(problem.at_line(document.line));
    } else if !is_empty_patch(document) {
        problems.extend(document::check_header(document).err());
        problems.extend(delete::extract(&mut document.clone(), origin).err());
    }
}

fn find_escaped_directives(node: &Node, problems: &mut Vec<Problem>) {
    if let Some(directive) = node.get("$$patch") {
        let problem =
            Problem::new("`$$patch` is talhelper's escape for `$patch`").at_line(directive.line);
        problems.push(problem.hint("write `$patch`, with one dollar sign"));
    }
    match &node.value {
        Value::List(items) => {
            for item in items {
                find_escaped_directives(item, problems);
            }
        }
        Value::Map(map) => {
            for node in map.values() {
                find_escaped_directives(node, problems);
            }
        }
        Value::Scalar(_) => {}
    }
}

fn is_empty_patch(document: &Node) -> bool {
    document
        .as_map()
        .is_some_and(|map| map.keys().all(|key| key == "version"))
}

pub fn apply(draft: &mut Draft, documents: &[Node], origin: Origin) -> Result<(), Vec<Problem>> {
    let mut steps = Vec::new();
    let mut merged = Vec::new();
    let mut problems = Vec::new();
    for document in documents {
        let mut rest = document.clone();
        let (deletions, is_emptied) =
            delete::extract(&mut rest, origin).map_err(|problem| vec![problem])?;
        let rest = if is_emptied || is_empty_patch(&rest) {
            Vec::new()
        } else {
            vec![rest]
        };
        let decoded = draft.decode(&rest, origin).unwrap_or_else(|found| {
            problems.extend(found);
            Vec::new()
        });
        merged.extend(rest);
        steps.push((Id::of(document), deletions, decoded));
    }
    if !Feature::RepeatedPatchDocuments.is_in(draft.dialect.talos) {
        refuse_repeats(&merged, origin)?;
    }
    if !problems.is_empty() {
        return Err(problems);
    }
    for (id, deletions, decoded) in steps {
        for deletion in &deletions {
            remove(draft, &id, deletion, origin).map_err(|problem| vec![problem])?;
        }
        for document in decoded {
            add(draft, &id, document, origin).map_err(|problem| vec![problem])?;
        }
    }
    Ok(())
}

fn position(draft: &Draft, id: &Id) -> Option<usize> {
    draft
        .documents
        .iter()
        .position(|document| document::kind_of(document) == id.kind() && Id::of(document) == *id)
}

fn remove(
    draft: &mut Draft,
    id: &Id,
    deletion: &delete::Deletion,
    origin: Origin,
) -> Result<(), Problem> {
    match position(draft, id) {
        Some(index) if deletion.is_whole_document() => {
            draft.documents.remove(index);
        }
        Some(index) => deletion.apply(&mut draft.documents[index], draft.dialect)?,
        None => {
            let problem = Problem::new(format!(
                "there is no such `{}` document to delete",
                origin.word(id.kind())
            ));
            let problem = match schema::kind(id.kind()) {
                Some(_) => problem,
                None => problem.suggest(id.kind(), schema::kinds().map(|kind| kind.name)),
            };
            draft.warnings.push(problem.at_line(deletion.line));
        }
    }
    Ok(())
}

fn add(draft: &mut Draft, id: &Id, document: Node, origin: Origin) -> Result<(), Problem> {
    if let Some(index) = position(draft, id) {
        let warnings =
            merge::document(&mut draft.documents[index], document, draft.dialect, origin)?;
        draft.warnings.extend(warnings);
        return Ok(());
    }
    let group = |kind: &str| schema::kind(kind).and_then(|kind| kind.name_group);
    let clashes = |other: &Id| {
        other.name == id.name
            && group(id.kind()).is_some()
            && group(other.kind()) == group(id.kind())
    };
    if let Some(other) = draft.documents.iter().map(Id::of).find(clashes) {
        let problem = Problem::new(format!(
            "this `{}` has the name of a `{}`",
            id.kind(),
            other.kind()
        ));
        return Err(problem
            .at_line(document.line)
            .hint("keep one of the two documents"));
    }
    let index = if id.kind() == LEGACY {
        0
    } else {
        draft.documents.len()
    };
    draft.documents.insert(index, document);
    Ok(())
}

pub fn refuse_repeats(documents: &[Node], origin: Origin) -> Result<(), Vec<Problem>> {
    let mut seen = BTreeMap::new();
    for document in documents {
        if let Some(first) = seen.insert(Id::of(document), document.line) {
            let kind = origin.word(document::kind_of(document));
            let problem = Problem::new(format!(
                "duplicate document: this `{kind}` repeats the one on line {first}"
            ));
            return Err(vec![
                problem
                    .at_line(document.line)
                    .hint("join the two, or put them in separate patches"),
            ]);
        }
    }
    Ok(())
}
