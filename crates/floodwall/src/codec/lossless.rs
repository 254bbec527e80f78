//! A walk over a value that finds what a format would change without an error.

use crate::BoxError;
use serde::{
    Serialize, Serializer,
    de::value::Error,
    ser::{self, Error as _},
};

/// What a format cannot keep.
#[derive(Clone, Copy, Default)]
pub(super) struct Loses {
    /// `Some(x)` is written as `x`, so `Some(None)` and `Some(())` come back as `None`.
    pub some_null: bool,
    /// `NaN` and the infinities are written as null.
    pub non_finite: bool,
    /// Fields have no names, so a skipped one shifts the rest.
    pub skipped_fields: bool,
}

pub(super) fn check(value: &impl Serialize, loses: Loses) -> Result<(), BoxError> {
    value.serialize(loses)?;
    Ok(())
}

/// Whether the value is written as null.
type Null = Result<bool, Error>;

fn refuse_if(lost: bool, what: &str) -> Null {
    if lost { Err(Error::custom(what)) } else { Ok(false) }
}

macro_rules! scalars {
    ($($method:ident($($argument:ty),*) -> $null:expr;)*) => {$(
        fn $method(self, $(_: $argument),*) -> Null {
            Ok($null)
        }
    )*};
}

macro_rules! containers {
    ($($method:ident($($argument:ty),*) -> $kind:ident;)*) => {$(
        type $kind = Self;

        fn $method(self, $(_: $argument),*) -> Result<Self, Error> {
            Ok(self)
        }
    )*};
}

impl Serializer for Loses {
    type Ok = bool;
    type Error = Error;

    scalars! {
        serialize_bool(bool) -> false;
        serialize_i8(i8) -> false;
        serialize_i16(i16) -> false;
        serialize_i32(i32) -> false;
        serialize_i64(i64) -> false;
        serialize_i128(i128) -> false;
        serialize_u8(u8) -> false;
        serialize_u16(u16) -> false;
        serialize_u32(u32) -> false;
        serialize_u64(u64) -> false;
        serialize_u128(u128) -> false;
        serialize_char(char) -> false;
        serialize_str(&str) -> false;
        serialize_bytes(&[u8]) -> false;
        serialize_unit_variant(&'static str, u32, &'static str) -> false;
        serialize_none() -> true;
        serialize_unit() -> true;
        serialize_unit_struct(&'static str) -> true;
    }

    containers! {
        serialize_seq(Option<usize>) -> SerializeSeq;
        serialize_tuple(usize) -> SerializeTuple;
        serialize_tuple_struct(&'static str, usize) -> SerializeTupleStruct;
        serialize_tuple_variant(&'static str, u32, &'static str, usize) -> SerializeTupleVariant;
        serialize_map(Option<usize>) -> SerializeMap;
        serialize_struct(&'static str, usize) -> SerializeStruct;
        serialize_struct_variant(&'static str, u32, &'static str, usize) -> SerializeStructVariant;
    }

    fn serialize_f32(self, value: f32) -> Null {
        self.serialize_f64(value.into())
    }

    fn serialize_f64(self, value: f64) -> Null {
        refuse_if(
            self.non_finite && !value.is_finite(),
            "JSON has no NaN or infinity; use the default codec",
        )
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Null {
        let lost = value.serialize(self)? && self.some_null;
        refuse_if(
            lost,
            "a `Some` around a null would come back as `None`; use an enum, or the postcard codec",
        )
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &'static str, value: &T) -> Null {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        _: &'static str,
        value: &T,
    ) -> Null {
        value.serialize(self).map(|_| false)
    }

    fn collect_str<T: std::fmt::Display + ?Sized>(self, _: &T) -> Null {
        Ok(false)
    }
}

macro_rules! members {
    ($($kind:ident { $($method:ident($($name:ty)?))+ $(; $skip:ident)? })*) => {$(
        impl ser::$kind for Loses {
            type Ok = bool;
            type Error = Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $(_: $name,)? value: &T) -> Result<(), Error> {
                value.serialize(*self).map(drop)
            })+

            $(fn $skip(&mut self, _: &'static str) -> Result<(), Error> {
                let what = "postcard cannot read back a skipped field; remove `skip_serializing_if`, or use the default codec";
                refuse_if(self.skipped_fields, what).map(drop)
            })?

            fn end(self) -> Null {
                Ok(false)
            }
        }
    )*};
}

members! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key() serialize_value() }
    SerializeStruct { serialize_field(&'static str); skip_field }
    SerializeStructVariant { serialize_field(&'static str); skip_field }
}
