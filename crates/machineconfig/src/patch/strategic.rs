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
    let mut indexed = Indexed::new(std::mem::take(&mut draft.documents));
    let outcome = steps.into_iter().try_for_each(|(id, deletions, decoded)| {
        for deletion in &deletions {
            remove(draft, &mut indexed, &id, deletion, origin)?;
        }
        let mut decoded = decoded.into_iter();
        decoded.try_for_each(|document| add(draft, &mut indexed, &id, document, origin))
    });
    draft.documents = indexed.into_documents();
    outcome.map_err(|problem| vec![problem])
}

/// A config's documents, which are found without a search, since a patch may hold thousands.
#[derive(Default)]
struct Indexed {
    /// A deleted one leaves a gap.
    documents: Vec<Option<Node>>,
    positions: BTreeMap<Id, usize>,
    /// Who has each name, among kinds that may not share one.
    names: BTreeMap<(&'static str, String), Id>,
}

fn name_in_group(id: &Id) -> Option<(&'static str, String)> {
    Some((schema::kind(id.kind())?.name_group?, id.name.clone()))
}

impl Indexed {
    fn new(documents: Vec<Node>) -> Self {
        let mut indexed = Self::default();
        for document in documents {
            indexed.push(document);
        }
        indexed
    }

    fn push(&mut self, document: Node) {
        let id = Id::of(&document);
        if let Some(name) = name_in_group(&id) {
            self.names.entry(name).or_insert_with(|| id.clone());
        }
        self.positions.entry(id).or_insert(self.documents.len());
        self.documents.push(Some(document));
    }

    fn get_mut(&mut self, id: &Id) -> Option<&mut Node> {
        self.documents[*self.positions.get(id)?].as_mut()
    }

    fn remove(&mut self, id: &Id) {
        if let Some(position) = self.positions.remove(id) {
            self.documents[position] = None;
        }
        if let Some(name) = name_in_group(id) {
            self.names.remove(&name);
        }
    }

    fn into_documents(self) -> Vec<Node> {
        let mut documents = Vec::from_iter(self.documents.into_iter().flatten());
        documents.sort_by_key(|document| document::kind_of(document) != LEGACY);
        documents
    }
}

fn remove(
    draft: &mut Draft,
    indexed: &mut Indexed,
    id: &Id,
    deletion: &delete::Deletion,
    origin: Origin,
) -> Result<(), Problem> {
    match indexed.get_mut(id) {
        Some(_) if deletion.is_whole_document() => indexed.remove(id),
        Some(document) => deletion.apply(document, draft.dialect)?,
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

fn add(
    draft: &mut Draft,
    indexed: &mut Indexed,
    id: &Id,
    document: Node,
    origin: Origin,
) -> Result<(), Problem> {
    if let Some(earlier) = indexed.get_mut(id) {
        let warnings = merge::document(earlier, document, draft.dialect, origin)?;
        draft.warnings.extend(warnings);
        return Ok(());
    }
    if let Some(other) = name_in_group(id).and_then(|name| indexed.names.get(&name)) {
        let problem = Problem::new(format!(
            "this `{}` has the name of a `{}`",
            id.kind(),
            other.kind()
        ));
        return Err(problem
            .at_line(document.line)
            .hint("keep one of the two documents"));
    }
    indexed.push(document);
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
