"""The checks that a served model gives the right answers: at any size, in any order, and with others at once."""
