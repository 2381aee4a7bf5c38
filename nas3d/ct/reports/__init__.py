"""The CT sections of a report. Of patients, only counts and pixels appear."""
