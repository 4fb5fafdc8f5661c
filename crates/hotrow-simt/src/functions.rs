//! Calling a vendor's library that is loaded at run time.

/// Declares a struct of function pointers, named for their symbols. The calling crate depends on `libloading`.
#[macro_export]
macro_rules! functions {
    ($name:ident { $($function:ident($($argument:ty),*) -> $result:ty;)* }) => {
        pub struct $name {
            $(pub $function: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $name {
            /// # Safety
            /// `library` is the one that these functions belong to, and stays loaded while they are in use.
            pub unsafe fn find(library: &libloading::Library) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: the signatures are the library's.
                Ok(unsafe { Self { $($function: *library.get(stringify!($function))?,)* } })
            }
        }
    };
}
