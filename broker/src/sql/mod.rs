//! The SQL subset of subscription filters and actions.
//!
//! Azure evaluates it as C# would, on values that keep their types. Null is such a value. Apart
//! from it stands "unknown", which a missing property gives and which is `None` throughout.

mod convert;
mod decimal;
mod evaluate;
mod like;
mod operators;
mod parser;
mod property;

use servicebus_message::Value;

pub(crate) use operators::is_same;
pub(crate) use parser::{parse_action, parse_filter};
use property::Property;

/// A filter or an action that has been read.
pub(crate) struct Parsed<T> {
    pub syntax: T,
    /// The first thing in it that the broker can run, and Azure refuses.
    pub extension: Option<&'static str>,
}

#[derive(Clone, Debug)]
pub(crate) enum Expression {
    /// A literal, or the value of a parameter.
    Constant(Value),
    Property(Property),
    /// `property(x)`: the property whose name `x` gives.
    Lookup(Box<Expression>),
    NewId,
    Exists(Property),
    Not(Box<Expression>),
    IsNull(Box<Expression>),
    In(Box<Expression>, Vec<Expression>),
    /// The text, the pattern and the escape character.
    Like(Box<[Expression; 3]>),
    Binary(Box<Expression>, Operator, Box<Expression>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operator {
    Or,
    And,
    Compare(Comparison),
    Calculate(Arithmetic),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

#[derive(Clone, Debug)]
pub(crate) enum Statement {
    Set(Property, Expression),
    Remove(String),
}
