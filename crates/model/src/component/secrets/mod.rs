//! Keeps a component's secret values out of what is shown.
//!
//! A chart can put a value anywhere and in any spelling, so nothing is searched for. Of a text that
//! was made from secrets, only what has a public source is shown.

mod errors;
mod vocabulary;

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

pub use vocabulary::Vocabulary;

use super::{Component, ComponentMark, FieldPath, LiveRelease, Mismatch, ObjectId};
use crate::REDACTED;

/// May hold secrets, so `Debug` shows none of it.
#[derive(Clone, PartialEq)]
pub struct Private<T>(Arc<T>);

impl<T> From<T> for Private<T> {
    fn from(value: T) -> Self {
        Self(Arc::new(value))
    }
}

impl<T> Deref for Private<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> fmt::Debug for Private<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(REDACTED)
    }
}

/// Says what may be shown of the names, paths and errors that helm and Kubernetes make from one
/// component.
#[derive(Debug, Clone, Default)]
pub struct Redactor {
    has_secrets: bool,
    public: Vec<Private<Vocabulary>>,
}

impl Redactor {
    pub fn new(
        name: &str,
        component: Option<&Component>,
        mark: Option<&ComponentMark>,
        release: Option<&LiveRelease>,
    ) -> Self {
        let wanted = component.and_then(|component| component.release.as_ref());
        // Only the mark could have told where the values of kedge's earlier revision came from.
        let is_unaccounted = |live: &LiveRelease| {
            let is_as_in_git = wanted
                .is_some_and(|wanted| Mismatch::between(&live.values, &wanted.values).is_empty());
            live.mark.is_some() && !is_as_in_git
        };
        let had_secrets = mark.map_or_else(
            || release.is_some_and(is_unaccounted),
            ComponentMark::tells_of_secrets,
        );
        if !had_secrets && !component.is_some_and(|component| component.has_secrets) {
            return Self::default();
        }
        let mut redactor = Self {
            has_secrets: true,
            public: vec![Vocabulary::of(name, component, mark).into()],
        };
        release.inspect(|release| redactor.allow(&release.contents.vocabulary));
        redactor
    }

    /// For a text of which nothing is known to be public.
    pub fn strict() -> Self {
        Self {
            has_secrets: true,
            public: Vec::new(),
        }
    }

    pub fn allow(&mut self, vocabulary: &Private<Vocabulary>) {
        self.public.push(vocabulary.clone());
    }

    /// Whether the component has, or ever had, a value from an encrypted file.
    pub fn has_secrets(&self) -> bool {
        self.has_secrets
    }

    fn may_show(&self, text: &str) -> bool {
        !self.has_secrets || vocabulary::spells(&self.public, text)
    }

    pub fn name<'a>(&self, name: &'a str) -> &'a str {
        if self.may_show(name) { name } else { REDACTED }
    }

    /// An object whose name is hidden is told by its template.
    pub fn object(&self, id: &ObjectId) -> String {
        if self.may_show(&id.name) {
            return id.to_string();
        }
        match self
            .public
            .iter()
            .find_map(|vocabulary| vocabulary.template_of(id))
        {
            Some(template) => format!("{}/{REDACTED} from {template}", id.kind),
            None => format!("{}/{REDACTED}", id.kind),
        }
    }

    pub fn path(&self, path: &FieldPath) -> FieldPath {
        FieldPath(path.0.iter().map(|key| self.name(key).to_owned()).collect())
    }

    /// An error in the words of helm or Kubernetes.
    pub fn error(&self, text: &str) -> String {
        if self.has_secrets {
            errors::summary(text, |place| self.may_show(place))
        } else {
            super::reason::concise(text)
        }
    }
}
