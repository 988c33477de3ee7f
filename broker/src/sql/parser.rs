//! The grammar of filters and actions. No rule reads a nested part twice, so time is linear.

use servicebus_message::names;
use winnow::ascii::{Caseless, digit0, digit1, multispace0};
use winnow::combinator::{
    alt, cut_err, delimited, eof, fail, not, opt, peek, preceded, repeat, separated, terminated,
};
use winnow::error::{ContextError, ErrMode};
use winnow::stream::Stateful;
use winnow::token::{none_of, one_of, take_while};
use winnow::{ModalResult, Parser};

use super::{Expression, Operator, Property, Scalar, Statement};
use crate::description::CORRELATED;
use crate::entities::content::slot;

const MAX_LENGTH: usize = 1024;
const MAX_DEPTH: usize = 32;
const MAX_STATEMENTS: usize = 32;
const RESERVED: [&str; 10] =
    ["and", "or", "not", "is", "in", "like", "escape", "exists", "set", "remove"];

/// The text, and how deeply nested the parser is in it.
type Input<'a> = Stateful<&'a str, usize>;
type Reason = ContextError<&'static str>;
type Parsed<T> = ModalResult<T, Reason>;

trait Rule<'a, T>: Parser<Input<'a>, T, ErrMode<Reason>> {}

impl<'a, T, P: Parser<Input<'a>, T, ErrMode<Reason>>> Rule<'a, T> for P {}

pub(crate) fn parse_filter(text: &str) -> Result<Expression, String> {
    let filter = parse(text, disjunction)?;
    match filter.may_be_boolean() {
        true => Ok(filter),
        false => Err("is a value, not a condition".to_owned()),
    }
}

pub(crate) fn parse_action(text: &str) -> Result<Vec<Statement>, String> {
    let statement = terminated(statement, opt(alt((mark(";"), mark(",")))));
    let statements: Vec<_> = parse(text, need(repeat(1.., statement), "expected SET or REMOVE"))?;
    match statements.len() <= MAX_STATEMENTS {
        true => Ok(statements),
        false => Err(format!("has more than {MAX_STATEMENTS} statements")),
    }
}

fn parse<'a, T>(text: &'a str, rule: impl Rule<'a, T>) -> Result<T, String> {
    if text.chars().nth(MAX_LENGTH).is_some() {
        return Err(format!("is longer than {MAX_LENGTH} characters"));
    }
    let mut whole = delimited(multispace0, rule, need(eof, "expected an operator or the end"));
    whole.parse(Input { input: text, state: 0 }).map_err(|error| {
        let before = text.get(..error.offset()).unwrap_or(text);
        let reason = error.inner().context().next().unwrap_or(&"unexpected text");
        format!("is invalid at character {}: {reason}", before.chars().count() + 1)
    })
}

/// Fails for good, with `reason`, where `rule` does not match.
fn need<'a, T>(rule: impl Rule<'a, T>, reason: &'static str) -> impl Rule<'a, T> {
    cut_err(rule.context(reason))
}

fn mark<'a>(text: &'static str) -> impl Rule<'a, ()> {
    (text, multispace0).void()
}

fn is_name_part(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn keyword<'a>(word: &'static str) -> impl Rule<'a, ()> {
    (Caseless(word), not(one_of(is_name_part)), multispace0).void()
}

fn closing<'a>() -> impl Rule<'a, ()> {
    need(mark(")"), "expected ')'")
}

fn nested<'a, T>(mut rule: impl Rule<'a, T>) -> impl Rule<'a, T> {
    move |input: &mut Input<'a>| {
        if input.state == MAX_DEPTH {
            return need(fail, "it is nested more than 32 levels deep").parse_next(input);
        }
        input.state += 1;
        let result = rule.parse_next(input);
        input.state -= 1;
        result
    }
}

fn binary(left: Expression, operator: Operator, right: Expression) -> Expression {
    Expression::Binary(Box::new(left), operator, Box::new(right))
}

/// Operands joined by operators of one precedence, from left to right.
fn chain<'a>(
    input: &mut Input<'a>,
    operand: fn(&mut Input<'a>) -> Parsed<Expression>,
    operator: impl Rule<'a, Operator>,
) -> Parsed<Expression> {
    let first = operand(input)?;
    let rest: Vec<_> = repeat(0.., (operator, operand)).parse_next(input)?;
    Ok(rest.into_iter().fold(first, |left, (operator, right)| binary(left, operator, right)))
}

fn disjunction(input: &mut Input) -> Parsed<Expression> {
    chain(input, conjunction, keyword("or").value(Operator::Or))
}

fn conjunction(input: &mut Input) -> Parsed<Expression> {
    chain(input, negation, keyword("and").value(Operator::And))
}

fn negation(input: &mut Input) -> Parsed<Expression> {
    let negated = preceded(keyword("not"), nested(negation));
    alt((negated.map(|inner| Expression::Not(Box::new(inner))), predicate)).parse_next(input)
}

fn predicate(input: &mut Input) -> Parsed<Expression> {
    let left = sum(input)?;
    if let Some((operator, right)) = opt((comparison, sum)).parse_next(input)? {
        return Ok(binary(left, operator, right));
    }
    let is = opt(keyword("is")).parse_next(input)?.is_some();
    let is_negated = opt(keyword("not")).parse_next(input)?.is_some();
    let test = if is {
        need(keyword("null"), "expected NULL").parse_next(input)?;
        Expression::IsNull(Box::new(left))
    } else if opt(keyword("in")).parse_next(input)?.is_some() {
        let items = separated(1.., sum, mark(","));
        let items =
            delimited(need(mark("("), "expected '('"), items, closing()).parse_next(input)?;
        Expression::In(Box::new(left), items)
    } else if opt(keyword("like")).parse_next(input)?.is_some() {
        let character = need(
            quoted('\'', '\'').verify_map(|text| text.parse().ok()),
            "expected one character in quotes",
        );
        let (pattern, escape) =
            (sum, opt(preceded(keyword("escape"), character))).parse_next(input)?;
        Expression::Like(Box::new(left), Box::new(pattern), escape)
    } else if is_negated {
        return need(fail, "expected IN or LIKE").parse_next(input);
    } else {
        left
    };
    Ok(if is_negated { Expression::Not(Box::new(test)) } else { test })
}

fn comparison(input: &mut Input) -> Parsed<Operator> {
    alt((
        alt((mark("<>"), mark("!="))).value(Operator::NotEqual),
        mark("<=").value(Operator::LessOrEqual),
        mark(">=").value(Operator::GreaterOrEqual),
        mark("<").value(Operator::Less),
        mark(">").value(Operator::Greater),
        mark("=").value(Operator::Equal),
    ))
    .parse_next(input)
}

fn sign(input: &mut Input) -> Parsed<Operator> {
    alt((mark("+").value(Operator::Add), mark("-").value(Operator::Subtract))).parse_next(input)
}

fn sum(input: &mut Input) -> Parsed<Expression> {
    chain(input, product, sign)
}

fn product(input: &mut Input) -> Parsed<Expression> {
    let operator = alt((
        mark("*").value(Operator::Multiply),
        mark("/").value(Operator::Divide),
        mark("%").value(Operator::Remainder),
    ));
    chain(input, operand, operator)
}

fn operand(input: &mut Input) -> Parsed<Expression> {
    let zero = || Expression::Constant(Scalar::Integer(0));
    let lookup = (alt((keyword("property"), keyword("p"))), mark("("));
    let exists = (keyword("exists"), need(mark("("), "expected '('"));
    let operand = alt((
        constant.map(Expression::Constant),
        (sign, nested(operand)).map(|(sign, value)| binary(zero(), sign, value)),
        delimited(mark("("), nested(disjunction), closing()),
        delimited(exists, need(property, "expected a property"), closing()).map(Expression::Exists),
        (keyword("newid"), mark("("), closing()).value(Expression::NewId),
        delimited(lookup, nested(sum), closing()).map(|name| Expression::Lookup(Box::new(name))),
        property.map(Expression::Property),
    ));
    need(operand, "expected a value or a property").parse_next(input)
}

fn constant(input: &mut Input) -> Parsed<Scalar> {
    alt((
        quoted('\'', '\'').map(Scalar::Text),
        preceded(peek(digits), need(digits.verify_map(number), "the number is out of range")),
        keyword("true").value(Scalar::Boolean(true)),
        keyword("false").value(Scalar::Boolean(false)),
        keyword("null").value(Scalar::Null),
    ))
    .parse_next(input)
}

fn digits<'a>(input: &mut Input<'a>) -> Parsed<&'a str> {
    let mantissa = alt(((digit1, opt(('.', digit0))).void(), ('.', digit1).void()));
    let exponent = (one_of(['e', 'E']), opt(one_of(['+', '-'])), digit1);
    terminated((opt('-'), mantissa, opt(exponent)).take(), multispace0).parse_next(input)
}

fn number(text: &str) -> Option<Scalar> {
    match text.contains(['.', 'e', 'E']) {
        true => text.parse().ok().filter(|value: &f64| value.is_finite()).map(Scalar::Float),
        false => text.parse().ok().map(Scalar::Integer),
    }
}

/// Text between two marks, in which a doubled closing mark stands for itself.
fn quoted<'a>(open: char, close: char) -> impl Rule<'a, String> {
    let character = alt((none_of(close), (close, close).value(close)));
    let end = (need(close, "a quote or bracket is not closed"), multispace0);
    delimited(open, repeat(0.., character), end)
}

fn name(input: &mut Input) -> Parsed<String> {
    let is_allowed = |word: &str| !RESERVED.iter().any(|other| other.eq_ignore_ascii_case(word));
    let start = one_of(|c: char| c.is_alphabetic() || c == '_');
    let word = (start, take_while(0.., |c| is_name_part(c) || c == '.')).take();
    let word = terminated(word.verify(is_allowed), multispace0).map(str::to_owned);
    alt((word, quoted('[', ']'), quoted('"', '"'))).parse_next(input)
}

fn property(input: &mut Input) -> Parsed<Property> {
    let system = name.verify_map(|name| Property::system(&name));
    alt((
        preceded(Caseless("sys."), need(system, "there is no such system property")),
        preceded(opt(Caseless("user.")), name).map(Property::User),
    ))
    .parse_next(input)
}

fn statement(input: &mut Input) -> Parsed<Statement> {
    let settable = property.verify(|property| {
        matches!(property, Property::User(_) | Property::Slot(_) | Property::TimeToLive)
    });
    let removable = property.verify_map(|property| match property {
        Property::User(name) => Some(name),
        _ => None,
    });
    let target = need(settable, "expected a property that can be set");
    alt((
        (keyword("set"), target, need(mark("="), "expected '='"), sum)
            .map(|((), target, (), value)| Statement::Set(target, value)),
        preceded(keyword("remove"), need(removable, "expected a user property"))
            .map(Statement::Remove),
    ))
    .parse_next(input)
}

impl Property {
    pub(super) fn system(name: &str) -> Option<Self> {
        let correlated = CORRELATED.iter().find(|known| known.name.eq_ignore_ascii_case(name));
        if let Some(known) = correlated {
            return Some(Self::Slot(known.slot));
        }
        Some(match &*name.to_ascii_lowercase() {
            "subject" => Self::Slot(slot::SUBJECT),
            "partitionkey" => Self::Annotation(names::PARTITION_KEY),
            "viapartitionkey" => Self::Annotation(names::VIA_PARTITION_KEY),
            "scheduledenqueuetimeutc" => Self::Annotation(names::SCHEDULED_ENQUEUE_TIME),
            "sequencenumber" => Self::SequenceNumber,
            "enqueuedtimeutc" => Self::EnqueuedTime,
            "deliverycount" => Self::DeliveryCount,
            "size" => Self::Size,
            "timetolive" => Self::TimeToLive,
            _ => return None,
        })
    }
}

impl Expression {
    fn may_be_boolean(&self) -> bool {
        use Operator::{Add, And, Divide, Multiply, Or, Remainder, Subtract};
        match self {
            Self::Constant(value) => matches!(value, Scalar::Boolean(_)),
            Self::NewId | Self::Binary(_, Add | Subtract | Multiply | Divide | Remainder, _) => {
                false
            }
            Self::Binary(left, And | Or, right) => left.may_be_boolean() && right.may_be_boolean(),
            Self::Not(inner) => inner.may_be_boolean(),
            _ => true,
        }
    }
}
