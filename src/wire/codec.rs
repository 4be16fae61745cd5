//! How each kind of field is written and read.

use std::fmt;
use std::ops::Deref;

use bytes::{Buf, BufMut, Bytes, BytesMut};

/// A buffer at least this long is sent from where it is, rather than copied.
const SHARE_BYTES_MIN: usize = 16 << 10;

/// Why a payload could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    /// A field, or a length's worth of bytes, is missing.
    #[error("the frame ends in the middle of a field")]
    Truncated,
    /// A length or count is negative where null is not allowed.
    #[error("a length or count is negative")]
    Negative,
    /// A name is not UTF-8.
    #[error("a name is not UTF-8")]
    Text,
    /// The lists are longer together than the reader allows.
    #[error("the request lists more than {} items", super::REQUEST_ELEMENTS_MAX)]
    TooManyElements,
    /// Bytes are left over, so a count or a length must be wrong.
    #[error("bytes are left over after the last field")]
    Trailing,
}

/// Encoded output: small fields are gathered, and large buffers are kept by reference.
#[derive(Debug, Default)]
pub struct Chunks {
    closed: Vec<Bytes>,
    open: BytesMut,
    closed_bytes: usize,
}

impl Chunks {
    /// Appends a copy of `bytes`.
    #[inline]
    pub fn copy(&mut self, bytes: &[u8]) {
        if self.open.capacity() == 0 {
            self.open.reserve(256);
        }
        self.open.put_slice(bytes);
    }

    /// The buffer to append to, with room for `size_bytes` more.
    #[inline]
    pub fn room(&mut self, size_bytes: usize) -> &mut BytesMut {
        self.open.reserve(size_bytes);
        &mut self.open
    }

    /// Appends `bytes`, without copying them if they are large.
    #[inline]
    pub fn share(&mut self, bytes: &Bytes) {
        if bytes.len() < SHARE_BYTES_MIN {
            return self.copy(bytes);
        }
        self.close();
        self.closed_bytes += bytes.len();
        self.closed.push(bytes.clone());
    }

    fn close(&mut self) {
        if !self.open.is_empty() {
            self.closed_bytes += self.open.len();
            self.closed.push(self.open.split().freeze());
        }
    }

    /// How many bytes have been appended and not yet taken.
    pub fn len(&self) -> usize {
        self.closed_bytes + self.open.len()
    }

    /// Whether there is nothing to take.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Takes everything appended so far, in order.
    pub fn take(&mut self) -> Vec<Bytes> {
        self.close();
        self.closed_bytes = 0;
        // An idle connection should not keep the buffer of its largest message.
        self.open = BytesMut::new();
        std::mem::take(&mut self.closed)
    }
}

/// Reads fields off the front of a payload.
#[derive(Debug)]
pub struct Decoder {
    rest: Bytes,
    /// A decoded element can be far larger than its encoding, so their number is limited.
    elements_left: usize,
}

impl Decoder {
    pub(super) fn new(rest: Bytes, elements_left: usize) -> Self {
        Self { rest, elements_left }
    }

    /// Whether the payload has been read to its end.
    pub fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    /// Takes all that is left.
    pub fn take_rest(&mut self) -> Bytes {
        std::mem::take(&mut self.rest)
    }

    #[inline]
    fn length(&mut self) -> Result<Option<usize>, Malformed> {
        match i32::decode(self)? {
            -1 => Ok(None),
            ..0 => Err(Malformed::Negative),
            // Every byte and every element takes at least one byte.
            length if length as usize > self.rest.len() => Err(Malformed::Truncated),
            length => Ok(Some(length as usize)),
        }
    }
}

/// A value with a layout in the native protocol.
pub trait Wire: Sized {
    /// How many bytes [`Self::encode`] appends.
    fn encoded_bytes(&self) -> usize;
    /// Appends the value to `out`.
    fn encode(&self, out: &mut Chunks);
    /// Takes a value off the front of `input`.
    fn decode(input: &mut Decoder) -> Result<Self, Malformed>;
}

macro_rules! integers {
    ($($integer:ty => $get:ident),*) => {$(
        impl Wire for $integer {
            #[inline]
            fn encoded_bytes(&self) -> usize {
                size_of::<Self>()
            }
            #[inline]
            fn encode(&self, out: &mut Chunks) {
                out.copy(&self.to_be_bytes());
            }
            #[inline]
            fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
                input.rest.$get().map_err(|_| Malformed::Truncated)
            }
        }
    )*};
}
integers!(i8 => try_get_i8, i16 => try_get_i16, i32 => try_get_i32, i64 => try_get_i64);

impl Wire for bool {
    fn encoded_bytes(&self) -> usize {
        1
    }
    fn encode(&self, out: &mut Chunks) {
        i8::from(*self).encode(out);
    }
    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        Ok(i8::decode(input)? != 0)
    }
}

/// A value that is sent after its length, so that a length of -1 can stand for null.
trait Counted: Sized {
    fn count(&self) -> usize;
    fn content_bytes(&self) -> usize {
        self.count()
    }
    fn encode_content(&self, out: &mut Chunks);
    fn decode_content(input: &mut Decoder, count: usize) -> Result<Self, Malformed>;
}

impl<T: Counted> Wire for T {
    #[inline]
    fn encoded_bytes(&self) -> usize {
        4 + self.content_bytes()
    }
    #[inline]
    fn encode(&self, out: &mut Chunks) {
        (self.count() as i32).encode(out);
        self.encode_content(out);
    }
    #[inline]
    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        Option::decode(input)?.ok_or(Malformed::Negative)
    }
}

impl<T: Counted> Wire for Option<T> {
    #[inline]
    fn encoded_bytes(&self) -> usize {
        self.as_ref().map_or(4, T::encoded_bytes)
    }
    #[inline]
    fn encode(&self, out: &mut Chunks) {
        match self {
            Some(value) => value.encode(out),
            None => (-1i32).encode(out),
        }
    }
    #[inline]
    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        input.length()?.map(|count| T::decode_content(input, count)).transpose()
    }
}

impl Counted for Bytes {
    fn count(&self) -> usize {
        self.len()
    }
    fn encode_content(&self, out: &mut Chunks) {
        out.share(self);
    }
    #[inline]
    fn decode_content(input: &mut Decoder, count: usize) -> Result<Self, Malformed> {
        Ok(input.rest.split_to(count))
    }
}

impl<T: Wire> Counted for Vec<T> {
    fn count(&self) -> usize {
        self.len()
    }
    fn content_bytes(&self) -> usize {
        self.iter().map(T::encoded_bytes).sum()
    }
    fn encode_content(&self, out: &mut Chunks) {
        self.iter().for_each(|element| element.encode(out));
    }
    fn decode_content(input: &mut Decoder, count: usize) -> Result<Self, Malformed> {
        let left = input.elements_left.checked_sub(count);
        input.elements_left = left.ok_or(Malformed::TooManyElements)?;
        let mut elements = Vec::with_capacity(count.min(64));
        for _ in 0..count {
            elements.push(T::decode(input)?);
        }
        Ok(elements)
    }
}

/// UTF-8 text that is cheap to clone. A decoded one shares its frame's buffer, so copy it to keep it.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(bytestring::ByteString);

impl Counted for Name {
    fn count(&self) -> usize {
        self.len()
    }
    fn encode_content(&self, out: &mut Chunks) {
        out.copy(self.as_bytes());
    }
    #[inline]
    fn decode_content(input: &mut Decoder, count: usize) -> Result<Self, Malformed> {
        input.rest.split_to(count).try_into().map(Self).map_err(|_| Malformed::Text)
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl std::borrow::Borrow<str> for Name {
    fn borrow(&self) -> &str {
        self
    }
}

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl From<String> for Name {
    fn from(text: String) -> Self {
        Self(text.into())
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&**self, formatter)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self)
    }
}

/// Declares structs whose layout is their fields in order.
macro_rules! messages {
    ($(
        $(#[$doc:meta])*
        $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        pub struct $name { $($(#[$field_doc])* pub $field: $type,)* }

        impl $crate::wire::Wire for $name {
            fn encoded_bytes(&self) -> usize {
                0 $(+ self.$field.encoded_bytes())*
            }
            fn encode(&self, out: &mut $crate::wire::Chunks) {
                $(self.$field.encode(out);)*
            }
            fn decode(input: &mut $crate::wire::Decoder) -> Result<Self, $crate::wire::Malformed> {
                Ok(Self { $($field: $crate::wire::Wire::decode(input)?,)* })
            }
        }
    )*};
}
pub(super) use messages;
