//! Guards dereference to [`Held`](super::Held), so `guard.clone()` would give a view that keeps no
//! lock. A method of the same name that can never be called makes that an error.

#[diagnostic::on_unimplemented(
    message = "a guard cannot be cloned",
    label = "a copy would not keep the lock",
    note = "move the guard, or share it in an `Arc`; `Held::clone(&guard)` gives a view that does not keep the lock"
)]
pub trait Unmet {}

macro_rules! forbid_clone {
    ($guard:ty) => {
        #[doc(hidden)]
        impl $guard {
            pub fn clone(&self)
            where
                for<'a> &'a Self: $crate::locks::no_clone::Unmet,
            {
            }

            pub fn to_owned(&self)
            where
                for<'a> &'a Self: $crate::locks::no_clone::Unmet,
            {
            }
        }
    };
}
pub(crate) use forbid_clone;
