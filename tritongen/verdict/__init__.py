"""Decides what passed. Every command and report takes its statuses, its headline and its exit code from here."""
