//! Lists and maps that are copied only when they are changed, since a thousand nodes may have the
//! same one.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

#[derive(Debug, Clone, Default)]
pub struct Shared<T>(Arc<T>);

impl<T: Default> Shared<T> {
    pub fn new() -> Self {
        Self::default()
    }
}

impl super::Map {
    pub fn with_capacity(keys: usize) -> Self {
        indexmap::IndexMap::with_capacity(keys).into()
    }
}

impl<T> Shared<T> {
    /// Whether both are the same piece of memory.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<T: PartialEq> PartialEq for Shared<T> {
    fn eq(&self, other: &Self) -> bool {
        self.is(other) || self.0 == other.0
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Clone> DerefMut for Shared<T> {
    fn deref_mut(&mut self) -> &mut T {
        Arc::make_mut(&mut self.0)
    }
}

impl<T> From<T> for Shared<T> {
    fn from(value: T) -> Self {
        Self(Arc::new(value))
    }
}

impl<T: FromIterator<A>, A> FromIterator<A> for Shared<T> {
    fn from_iter<I: IntoIterator<Item = A>>(items: I) -> Self {
        T::from_iter(items).into()
    }
}

impl<T: Clone + IntoIterator> IntoIterator for Shared<T> {
    type Item = T::Item;
    type IntoIter = T::IntoIter;

    fn into_iter(self) -> T::IntoIter {
        Arc::unwrap_or_clone(self.0).into_iter()
    }
}

impl<'a> IntoIterator for &'a super::List {
    type Item = &'a super::Node;
    type IntoIter = std::slice::Iter<'a, super::Node>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a> IntoIterator for &'a super::Map {
    type Item = (&'a String, &'a super::Node);
    type IntoIter = indexmap::map::Iter<'a, String, super::Node>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}
