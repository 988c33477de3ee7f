//! The SQL subset of subscription filters and actions.

mod evaluate;
mod like;
mod parser;
mod scalar;

pub(crate) use parser::{parse_action, parse_filter};
pub(crate) use scalar::Scalar;

#[derive(Clone, Debug)]
pub(crate) enum Expression {
    Constant(Scalar),
    Property(Property),
    /// `property(x)`: the property whose name `x` gives.
    Lookup(Box<Expression>),
    NewId,
    Exists(Property),
    Not(Box<Expression>),
    IsNull(Box<Expression>),
    In(Box<Expression>, Vec<Expression>),
    /// The text, the pattern and the escape character.
    Like(Box<Expression>, Box<Expression>, Option<char>),
    Binary(Box<Expression>, Operator, Box<Expression>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operator {
    Or,
    And,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

#[derive(Clone, Debug)]
pub(crate) enum Property {
    User(String),
    /// A position in the message's `properties` section.
    Slot(usize),
    Annotation(&'static str),
    SequenceNumber,
    EnqueuedTime,
    DeliveryCount,
    Size,
    TimeToLive,
}

#[derive(Clone, Debug)]
pub(crate) enum Statement {
    Set(Property, Expression),
    Remove(String),
}
