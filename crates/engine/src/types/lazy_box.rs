//! A value that takes only a pointer while it is empty, for parts that most sessions do not use.

use std::ops::{Deref, DerefMut};

use super::block_bytes;

/// It reads as [`Empty::EMPTY`] until it is first borrowed mutably, which allocates it.
#[derive(Default)]
pub struct LazyBox<T>(Option<Box<T>>);

pub trait Empty: Default + 'static {
    /// The same as its default.
    const EMPTY: &'static Self;
}

impl<T> LazyBox<T> {
    /// Without what the value points to.
    #[inline]
    pub fn box_memory(&self) -> usize {
        if self.0.is_some() { block_bytes(size_of::<T>()) } else { 0 }
    }

    /// Frees the value and makes it empty again, if the condition holds.
    pub fn reset_if(&mut self, condition: impl FnOnce(&T) -> bool) {
        self.0.take_if(|value| condition(value));
    }
}

impl<T: Empty> Deref for LazyBox<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_deref().unwrap_or(T::EMPTY)
    }
}

impl<T: Empty> DerefMut for LazyBox<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        self.0.get_or_insert_with(allocate)
    }
}

#[cold]
fn allocate<T: Default>() -> Box<T> {
    Box::default()
}
