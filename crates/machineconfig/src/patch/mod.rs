//! Patches, as talosctl reads and applies them.

mod delete;
mod json6902;
mod merge;
mod strategic;
mod variables;

use std::collections::BTreeSet;

pub(super) use variables::{Variables, uses_secret};

use super::compatibility::NEWEST_KNOWN;
use super::document::{self, Id, LEGACY};
use super::provenance::{Origin, Place, Redactions};
use super::releases::{self, Feature};
use super::schema::{Decoder, Dialect};
use json6902::Operation;
use kedge_base::Minor;
use kedge_base::problem::{Problem, Problems};
use kedge_base::yaml::{Node, Value};

/// One file of strategic-merge documents or of JSON6902 operations.
#[derive(Clone)]
pub struct Patch {
    file: String,
    documents: Vec<Node>,
    origin: Origin,
    /// See `former.rs`.
    former: Option<Box<Patch>>,
    /// The name of each `${kedge:…}` in it.
    variables: BTreeSet<String>,
}

/// It shows no value.
impl std::fmt::Debug for Patch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Patch({})", self.file)
    }
}

impl Patch {
    /// Checks what does not depend on a node. Kinds and keys are checked against its Talos version
    /// when rendering.
    pub fn new(file: &str, documents: Vec<Node>) -> Result<Self, Problems> {
        Self::from_origin(file, documents, Origin::Plain)
    }

    /// Neither the values of an encrypted patch nor the keys that its author chose are ever shown.
    pub fn from_origin(file: &str, documents: Vec<Node>, origin: Origin) -> Result<Self, Problems> {
        let patch = Self::verbatim_from(file, documents, origin)?;
        let mut problems = Vec::new();
        for document in &patch.documents {
            variables::check(document, &mut problems);
        }
        patch.outcome(problems).map(|()| patch)
    }

    /// A patch that is never rendered, so that `${kedge:…}` is text like any other.
    pub fn verbatim(file: &str, documents: Vec<Node>) -> Result<Self, Problems> {
        Self::verbatim_from(file, documents, Origin::Plain)
    }

    pub fn verbatim_from(
        file: &str,
        documents: Vec<Node>,
        origin: Origin,
    ) -> Result<Self, Problems> {
        let patch = Self {
            file: file.to_owned(),
            variables: variables::used_in(&documents),
            documents,
            origin,
            former: None,
        };
        let mut problems = Vec::new();
        match operations(&patch.documents) {
            Some(items) => {
                problems.extend(items.iter().filter_map(|item| Operation::read(item).err()))
            }
            None => {
                for document in &patch.documents {
                    strategic::check(document, origin, &mut problems);
                }
            }
        }
        patch.outcome(problems).map(|()| patch)
    }

    /// With what kedge 0.1.0 read, if it read something else and accepted that.
    pub fn with_former(self, documents: Option<Vec<Node>>) -> Self {
        let former = documents.and_then(|it| Self::from_origin(&self.file, it, self.origin).ok());
        Self {
            former: former.map(Box::new),
            ..self
        }
    }

    pub(super) fn former(&self) -> Option<&Self> {
        self.former.as_deref()
    }

    pub fn origin(&self) -> Origin {
        self.origin
    }

    /// The `a.b` of each `${kedge:secret:a.b}`, sorted.
    pub fn secret_references(&self) -> Vec<String> {
        let paths = self
            .variables
            .iter()
            .filter_map(|name| name.strip_prefix(variables::SECRET));
        paths.map(String::from).collect()
    }

    pub(super) fn names_its_node(&self) -> bool {
        ["node.name", "node.address"]
            .into_iter()
            .any(|name| self.variables.contains(name))
            || self.former().is_some_and(Self::names_its_node)
    }

    fn outcome(&self, problems: Vec<Problem>) -> Result<(), Problems> {
        if problems.is_empty() {
            Ok(())
        } else {
            Err(self.locate(problems))
        }
    }

    fn locate(&self, problems: Vec<Problem>) -> Problems {
        Problems(
            problems
                .into_iter()
                .map(|problem| problem.in_file(&self.file))
                .collect(),
        )
    }

    /// This patch for one node, with its secret parts noted in `redactions`.
    pub(super) fn resolve(
        &self,
        variables: &Variables,
        redactions: &mut Redactions,
    ) -> Result<Self, Problems> {
        let mut resolved = self.clone();
        if self.variables.is_empty()
            && self.origin == Origin::Plain
            && operations(&self.documents).is_none()
        {
            return Ok(resolved);
        }
        let mut problems = Vec::new();
        for document in &mut resolved.documents {
            variables.substitute(document, &mut problems);
        }
        self.outcome(problems)?;
        match operations(&self.documents).zip(operations(&resolved.documents)) {
            Some((written, filled)) => {
                for (written, filled) in written.iter().zip(filled) {
                    if let Ok(operation) = Operation::read(filled) {
                        self.note_operation(written, &operation, redactions);
                    }
                }
            }
            None => {
                for (written, filled) in self.documents.iter().zip(&resolved.documents) {
                    redactions.note(
                        &Place::of_kind(document::kind_of(filled)),
                        written,
                        filled,
                        self.origin,
                    );
                }
            }
        }
        Ok(resolved)
    }

    fn note_operation(&self, written: &Node, operation: &Operation, redactions: &mut Redactions) {
        let mut place = Place::of_kind(LEGACY);
        for key in &operation.path {
            place = place.below(key);
            if self.origin == Origin::Encrypted {
                redactions.note_key(place.clone());
            }
        }
        if operation.transfers() {
            // It may have taken a secret to a field that is otherwise shown.
            redactions.note_place(place);
        } else if let Some((written, filled)) = written.get("value").zip(operation.value) {
            redactions.note(&place, written, filled, self.origin);
        }
    }

    /// The file and line where this patch deletes just `path`, if it does.
    pub(super) fn deletion_of(&self, kind: &str, path: &[&str]) -> Option<(&str, u32)> {
        let line = match operations(&self.documents) {
            Some(_) if kind != LEGACY => return None,
            Some(items) => {
                let removes = |item: &&Node| {
                    Operation::read(item).is_ok_and(|operation| operation.removes(path))
                };
                items.iter().find(removes)?.line
            }
            None => {
                let mut documents = self
                    .documents
                    .iter()
                    .filter(|document| document::kind_of(document) == kind);
                documents
                    .find_map(|document| document.at(path)?.get("$patch"))?
                    .line
            }
        };
        Some((&self.file, line))
    }

    /// The file and line where this patch writes `path` in a document, if it does.
    pub(super) fn place_of(&self, id: &Id, path: &[&str]) -> Option<(&str, u32)> {
        let line = match operations(&self.documents) {
            Some(_) if id.kind() != LEGACY => return None,
            Some(items) => {
                let writes = |item: &&Node| {
                    Operation::read(item).is_ok_and(|operation| operation.writes(path))
                };
                items.iter().rfind(writes)?.line
            }
            None => {
                self.documents
                    .iter()
                    .filter(|document| Id::of(document) == *id)
                    .find_map(|node| document::reach(node, path))?
                    .line
            }
        };
        Some((&self.file, line))
    }
}

pub(super) fn operations(documents: &[Node]) -> Option<&[Node]> {
    match documents {
        [
            Node {
                value: Value::List(items),
                ..
            },
        ] => Some(items),
        _ => None,
    }
}

/// A config while patches are applied to it. Its documents are decoded.
pub(super) struct Draft {
    pub documents: Vec<Node>,
    pub dialect: Dialect,
    pub warnings: Vec<Problem>,
}

impl Draft {
    pub fn new(documents: &[Node], dialect: Dialect) -> Result<Self, Vec<Problem>> {
        Self::from_origin(documents, dialect, Origin::Plain)
    }

    pub fn from_origin(
        documents: &[Node],
        dialect: Dialect,
        origin: Origin,
    ) -> Result<Self, Vec<Problem>> {
        let mut draft = Self {
            documents: Vec::new(),
            dialect,
            warnings: Vec::new(),
        };
        draft.load(documents, origin)?;
        Ok(draft)
    }

    fn load(&mut self, documents: &[Node], origin: Origin) -> Result<(), Vec<Problem>> {
        strategic::refuse_repeats(documents, origin)?;
        self.documents = self.decode(documents, origin)?;
        self.documents
            .sort_by_key(|document| document::kind_of(document) != LEGACY);
        Ok(())
    }

    fn decode(&mut self, documents: &[Node], origin: Origin) -> Result<Vec<Node>, Vec<Problem>> {
        let mut decoder = Decoder::for_origin(self.dialect, origin);
        let decoded = documents
            .iter()
            .map(|document| decoder.document(document))
            .collect();
        if self.dialect.talos > NEWEST_KNOWN {
            let hint = format!(
                "kedge knows Talos up to {NEWEST_KNOWN}, and leaves this for the node to judge"
            );
            self.warnings
                .extend(decoder.unknown.drain(..).map(|problem| problem.hint(&hint)));
        }
        let problems = decoder.problems();
        if problems.is_empty() {
            Ok(decoded)
        } else {
            Err(problems)
        }
    }

    pub fn encoded(&self) -> Vec<Node> {
        document::encode_all(&self.documents, self.dialect)
    }

    pub fn apply(&mut self, patch: &Patch) -> Result<(), Problems> {
        let earlier = self.warnings.len();
        let outcome = match operations(&patch.documents) {
            Some(items) => {
                let mut documents = self.encoded();
                // Lines in messages must be this patch's own.
                for document in &mut documents {
                    document.each_line(&|_| 0);
                }
                json6902::apply(&mut documents, items, patch.origin)
                    .map_err(|problem| vec![problem])
                    .and_then(|()| self.load(&documents, patch.origin))
            }
            None => strategic::apply(self, &patch.documents, patch.origin),
        };
        let warnings = patch.locate(self.warnings.split_off(earlier));
        self.warnings.extend(warnings.0);
        outcome.map_err(|problems| patch.locate(problems))
    }
}

/// What `talosctl machineconfig patch` prints, and warnings. As there, the result is not validated.
///
/// Without a `release`, the rules are those of the oldest one, from 1.12, that can read the base.
pub fn merge_like_talosctl(
    base_file: &str,
    mut documents: Vec<Node>,
    patches: &[Patch],
    release: Option<Minor>,
) -> Result<(Vec<Node>, Vec<Problem>), Problems> {
    if documents.is_empty() {
        return Err(Problem::new("is empty").in_file(base_file).into());
    }
    let reads_base = |release: &Minor| Draft::new(&documents, Dialect::of(*release)).is_ok();
    let mut known = releases::known().filter(|release| Feature::ZeroValuePatches.is_in(*release));
    let talos = release
        .or_else(|| known.find(reads_base))
        .unwrap_or(NEWEST_KNOWN);
    let dialect = Dialect::for_contract(talos, talos);
    let mut source = base_file;
    let mut draft = None::<Draft>;
    let mut warnings = Vec::new();
    for patch in patches {
        // JSON6902 works on the text, so talosctl neither checks nor tidies what it leaves.
        if let Some(items) = operations(&patch.documents) {
            documents = draft.take().map_or(documents, |draft| draft.encoded());
            for document in &mut documents {
                document.each_line(&|_| 0);
            }
            json6902::apply(&mut documents, items, patch.origin)
                .map_err(|problem| problem.in_file(&patch.file))?;
            source = &patch.file;
            continue;
        }
        let in_source = |problems: Vec<Problem>| {
            Problems(
                problems
                    .into_iter()
                    .map(|one| one.in_file(source))
                    .collect(),
            )
        };
        let mut next =
            draft.map_or_else(|| Draft::new(&documents, dialect).map_err(in_source), Ok)?;
        next.apply(patch)?;
        warnings.append(&mut next.warnings);
        draft = Some(next);
    }
    Ok((draft.map_or(documents, |draft| draft.encoded()), warnings))
}
