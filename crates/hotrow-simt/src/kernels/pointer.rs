//! Typed device addresses, which become the pointers in a kernel's parameters.

use std::marker::PhantomData;

use hotrow_backend::{
    Buffer, Result,
    declarations::{Declared, Type},
};

use super::address_of;
use crate::Address;

/// The device address of some `T`s, or of `()` where another parameter decides the type. The default is null.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Pointer<T, const IS_MUTABLE: bool>(Address, PhantomData<T>);

/// `const T*` in a kernel.
pub type ConstPtr<T> = Pointer<T, false>;
/// `T*` in a kernel.
pub type MutPtr<T> = Pointer<T, true>;

impl<T: Declared, const IS_MUTABLE: bool> Declared for Pointer<T, IS_MUTABLE> {
    const TYPE: Type = Type::Pointer { to: &T::TYPE, is_mutable: IS_MUTABLE };
}

impl<T, const IS_MUTABLE: bool> Pointer<T, IS_MUTABLE> {
    /// The address of the `T` that is `count` further on.
    pub fn offset(self, count: usize) -> Self {
        Self(self.0 + (count * size_of::<T>()) as Address, PhantomData)
    }

    pub fn is_null(&self) -> bool {
        self.0 == 0
    }

    /// Points to this address, for a kernel that only reads it.
    pub fn cast_const(self) -> ConstPtr<T> {
        Pointer(self.0, PhantomData)
    }
}

/// Points to the start of `buffer`.
pub fn pointer<T, const IS_MUTABLE: bool>(buffer: &Buffer) -> Result<Pointer<T, IS_MUTABLE>> {
    pointer_at(buffer, 0)
}

/// Points `bytes` into `buffer`.
pub fn pointer_at<T, const IS_MUTABLE: bool>(buffer: &Buffer, bytes: usize) -> Result<Pointer<T, IS_MUTABLE>> {
    Ok(Pointer(address_of(buffer)? + bytes as Address, PhantomData))
}

/// Points to the start of `buffer`, or is null if there is none.
pub fn pointer_or_null<T, const IS_MUTABLE: bool>(buffer: Option<&Buffer>) -> Result<Pointer<T, IS_MUTABLE>> {
    buffer.map_or(Ok(Pointer(0, PhantomData)), pointer)
}
