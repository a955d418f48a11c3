"""Ray Train, Ray Data, Ray Tune and Spark. No other package imports them, and this file imports none."""
